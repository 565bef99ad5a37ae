# A .gitlab-ci.yml for a repository that holds bench/tasks.jsonl and bench/settings.json. It needs the variables
# ORCHESTRATOR_PACKAGE (the wheel or Git URL to install), OUROBOROS_URL, and a provider's key, masked.
benchmark:
  image: python:3.11-bookworm
  # On a runner that mounts the engine's socket, leave out the service and the DOCKER_ variables.
  services:
    - docker:28-dind
  variables:
    DOCKER_HOST: tcp://docker:2376
    DOCKER_TLS_CERTDIR: /certs
    DOCKER_TLS_VERIFY: "1"
    DOCKER_CERT_PATH: /certs/client
    # The job and the engine both have the project's folder, under the same path.
    ORCHESTRATOR_HOME: $CI_PROJECT_DIR/.orchestrator
  cache:
    # Change the key to save the images afresh, such as when the dependencies have changed.
    key: orchestrator-images-1
    paths: [images.tar]
    when: always
  before_script:
    - pip install "$ORCHESTRATOR_PACKAGE"
    - git clone --depth 1 "$OUROBOROS_URL" ouroboros
  script:
    - orchestrator image load images.tar --if-exists
    - test -f images.tar || orchestrator image save images.tar --repo ouroboros
    - orchestrator doctor --repo ouroboros
    - orchestrator run bench/tasks.jsonl --repo ouroboros --settings bench/settings.json --out run --max-cost 20 --min-pass-rate 80%
  artifacts:
    when: always
    paths: [run]
    reports:
      junit: run/junit.xml
