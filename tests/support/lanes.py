from orchestrator.batch.controller import Controller
from orchestrator.batch.lanes import LocalLanes
from orchestrator.batch.run import begin, choose_tasks
from orchestrator.batch.store.folder import hold


def drive_fake_lanes(tasks, options, make_lane, observer=lambda _: None):
    """A run with the real controller and run folder. `make_lane` takes a lane's index and the controller's `post`."""
    batch, execution = choose_tasks(tasks, options), options.execution
    with hold(execution.folder) as folder:
        schedule = begin(folder, {}, batch, options, execution.lanes)
        controller = Controller(folder, schedule, execution, options.budget.max_cost, observer)
        return controller.drive(LocalLanes(lambda lane: make_lane(lane, controller.post), folder.path, controller.post))
