"""`python -m treegym_trainer.slurm_job CONFIG OUT`: what a Slurm job runs, with its saved config."""

import logging
import pickle
import signal
import sys
from pathlib import Path

from treegym.errors import RunError, UserError
from treegym_trainer.run import run_training

logger = logging.getLogger("treegym_trainer.slurm_job")  # __name__ is __main__


def _train(saved_config: str, out: str) -> int:
    try:
        if row := run_training(pickle.loads(Path(saved_config).read_bytes()), Path(out)):
            logger.info(f"Trained to step {row['step']}. The model is in {Path(out, 'model')}.")
    except (UserError, RunError) as error:
        logger.error(f"Error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        logger.info("Interrupted. The job's next start resumes.")
        return 128 + signal.SIGTERM
    return 0


if __name__ == "__main__":
    sys.exit(_train(*sys.argv[1:]))
