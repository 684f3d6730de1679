"""`treegym serve`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from treegym.cli.flags import Repeated, pairs, read_settings

_Positive = Parameter(validator=validators.Number(gt=0))


def serve(
    *,
    model: str,
    base_url: str | None = None,
    role: Repeated = (),
    max_tokens: int = 4096,
    set: Repeated = (),
    host: str = "127.0.0.1",
    port: int = 8000,
    out: Path | None = None,
    max_episodes: Annotated[int, _Positive] = 1024,
    max_stored_tokens: Annotated[int, _Positive] = 32_000_000,
    expire: Annotated[float, _Positive] = 1800,
) -> None:
    """Serve a model behind the recording, OpenAI-compatible proxy.

    The main key is `$TREEGYM_API_KEY`, or a new one that is written to `OUT/api_key`.

    Parameters
    ----------
    model
        A Hugging Face name or folder, or a served model's name.
    base_url
        The OpenAI-compatible server that has the model.
    role
        NAME=MODEL or NAME=MODEL@URL: another model, called by NAME and not recorded as turns.
    max_tokens
        The most tokens in one reply.
    set
        KEY=VALUE: any config key, such as model.temperature=0.7.
    host
        The address to listen on.
    port
        The port to listen on; 0 takes a free one.
    out
        The folder for the episodes (default: a new one under runs/).
    max_episodes
        The most episodes open at once.
    max_stored_tokens
        The most tokens that open episodes may hold in all.
    expire
        Seconds without a call after which an episode counts as abandoned.
    """
    import os
    import time

    from treegym import serve as serving
    from treegym.config.loader import load_config
    from treegym.config.schema import RunConfig
    from treegym.system import interrupts

    config = load_config(
        RunConfig,
        [],
        {},
        workflow="an outside program",
        model=model,
        base_url=base_url,
        max_tokens=max_tokens,
        roles=pairs(role, "--role NAME=MODEL"),
        settings=read_settings(set),
    )
    out = out or Path("runs") / f"serve-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    interrupts.run(
        serving.serve(config, host, port, out, serving.Limits(max_episodes, max_stored_tokens, expire))
    )
