"""Training from Python, in this process or in one of its own."""

import signal

from skimlm.cli.command import as_override, composed
from skimlm.cli.user_configs import user_configs
from skimlm.errors import UserError
from skimlm.runs.folder import RunFolder
from skimlm.training.launch import PATHS, Launch, make_plan
from skimlm.training.placement import Placement, is_launched_for_us
from skimlm.training.processes import train_apart
from skimlm.training.run import train
from skimlm.training.stopping import OUT_OF_TIME


def train_here(arguments: list[str]) -> RunFolder:
    with user_configs(arguments) as others:
        return _train(others)


def _train(arguments: list[str]) -> RunFolder:
    with composed("train", arguments, PATHS) as (settings, overrides):
        launch = Launch.take_from(settings)
        plan = make_plan(launch, settings, overrides)
    with plan:
        in_one_process = Placement.of(plan.config).devices == 1 or is_launched_for_us()
        code = train(plan, launch.trust_code, launch.dry_run) if in_one_process else 0
    if not in_one_process:  # Lightning would start the other ranks by running the caller's whole program again
        code = train_apart([*overrides, as_override("run_dir", str(plan.folder.path))])
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if code > 128:
        raise SystemExit(code)
    if code not in (0, OUT_OF_TIME):
        raise UserError("training failed, for the reason that is printed above")
    return plan.folder
