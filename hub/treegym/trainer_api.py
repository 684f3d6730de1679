"""What `treegym_trainer` may import from the hub, beside `treegym.errors`. `make lint` holds it to this list.

It is an interface between two packages that are released together, and not a public one.
"""

from treegym.config.functions import check_function, find_function
from treegym.config.loader import Location, RunArguments, load_config
from treegym.config.schema import Count, EnvSettings, ModelSettings, RunConfig, Seconds, Settings, Share, Size
from treegym.envs.registry import find as find_environment
from treegym.models.base import ContextOverflow, Model, Reply, Request, RequestRefused
from treegym.models.opening import check_model
from treegym.models.trace import TokenPath, Trace
from treegym.profiling.selection import check_profile, select_tasks
from treegym.report import write_report
from treegym.rollout.loaded_env import LoadedEnv, Task, check_settings, open_env
from treegym.rollout.loop import FailureLimit, Job, play
from treegym.runs.episodes import FILE_NAME as EPISODES
from treegym.runs.episodes import Episode, StopReason, read_episodes
from treegym.runs.folder import RunDirectory, read_run
from treegym.runtimes.ray.connection import connected, is_connected
from treegym.system.cache import build_once, digest, episode_seed
from treegym.system.home import home
from treegym.system.interrupts import run as run_interruptibly
from treegym.system.jsonl import Appender, read_lines, write_json, write_whole
from treegym.system.terminal import console
from treegym.system.text import read_template
from treegym.system.uv import create_venv, run_uv
from treegym_sandboxes.sizes import parse_size

__all__ = [
    "EPISODES",
    "Appender",
    "ContextOverflow",
    "Count",
    "EnvSettings",
    "Episode",
    "FailureLimit",
    "Job",
    "LoadedEnv",
    "Location",
    "Model",
    "ModelSettings",
    "Reply",
    "Request",
    "RequestRefused",
    "RunArguments",
    "RunConfig",
    "RunDirectory",
    "Seconds",
    "Settings",
    "Share",
    "Size",
    "StopReason",
    "Task",
    "TokenPath",
    "Trace",
    "build_once",
    "check_function",
    "check_model",
    "check_profile",
    "check_settings",
    "connected",
    "console",
    "create_venv",
    "digest",
    "episode_seed",
    "find_environment",
    "find_function",
    "home",
    "is_connected",
    "load_config",
    "open_env",
    "parse_size",
    "play",
    "read_episodes",
    "read_lines",
    "read_run",
    "read_template",
    "run_interruptibly",
    "run_uv",
    "select_tasks",
    "write_json",
    "write_report",
    "write_whole",
]
