"""`treegym train`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from treegym.cli.flags import Json, RunFlags
from treegym.system.terminal import plain


def train(
    *envs: str,
    out: Path,
    steps: int | None = None,
    batch: int | None = None,
    rollouts: int | None = None,
    from_profile: Path | None = None,
    warm_start: Path | None = None,
    sampler: str | None = None,
    processes: int | None = None,
    staleness: int | None = None,
    dry_run: bool = False,
    flags: RunFlags | None = None,
    as_json: Json = False,
) -> None:
    """Train a model on environments. The same command resumes.

    Parameters
    ----------
    envs
        Environments, by name or folder.
    out
        The folder for metrics, episodes, checkpoints, the report and the trained model.
    steps
        How many steps (default 100). Raise it later to carry on.
    batch
        Tasks in a step (default 8).
    rollouts
        Episodes of each task, which are compared with each other (default 8).
    from_profile
        Train on the tasks that this profile found mixed.
    warm_start
        First imitate the successful episodes of this profile.
    sampler
        builtin (default) or vllm.
    processes
        Shard the model over this many processes, with FSDP2.
    staleness
        Let sampling run this many steps ahead of training (default 0).
    dry_run
        Print the Slurm job of the config's slurm table, and submit nothing.
    """
    from treegym_trainer import run

    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a workflow may print
        row = run.train(
            *envs,
            out=out,
            steps=steps,
            batch=batch,
            rollouts=rollouts,
            from_profile=from_profile,
            warm_start=warm_start,
            sampler=sampler,
            processes=processes,
            staleness=staleness,
            dry_run=dry_run,
            **(flags or RunFlags()).arguments(),
        )
    if row and as_json:
        print(json.dumps(row))
    elif "job" in row:
        print(plain(f"Submitted Slurm job {row['job']}.\nLog: {row['log']}"))
    elif dry_run:
        print(plain(f"{row['script']}\n# On each node, this runs:\n# {row['command']}"))
    elif row:
        print(
            plain(f"Trained to step {row['step']}.\nModel:  {out / 'model'}\nReport: {out / 'report.html'}")
        )
