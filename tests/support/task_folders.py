# A verifier, for a condition in the shell.
REWARD = "#!/bin/sh\nif {}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"


def task_folder(folder, dockerfile, instruction, test, solution=""):
    files = {
        "task.toml": "",
        "instruction.md": instruction,
        "environment/Dockerfile": dockerfile,
        "tests/test.sh": test,
    }
    for name, text in (files | ({"solution/solve.sh": f"#!/bin/bash\n{solution}\n"} if solution else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
