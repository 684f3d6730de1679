"""One vLLM server, as seen over HTTP."""

import json
import os
from typing import Any

import openai


class ServerError(Exception):
    """`status` is None where no answer came."""

    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status = status


class Server:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = ""
        """The name that requests ask for."""
        self.context_length: int | None = None
        self.alive = True
        self.load = 0
        self._key = os.environ.get("VLLM_API_KEY", "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # a web proxy cannot reach loopback
        )

    async def call(self, path: str, body: Any = None, timeout: float = 600, method: str = "post") -> Any:
        options: Any = {"timeout": timeout}
        try:
            if method == "get":
                text = await self._client.get(path, cast_to=str, options=options)
            else:
                text = await self._client.post(path, body=body or {}, cast_to=str, options=options)
        except openai.APIStatusError as error:
            said = error.message.replace(self._key, "[key]") if self._key else error.message
            raise ServerError(f"{self.url}{path} answered: {said:.500}", error.status_code) from None
        except openai.APIError as error:
            raise ServerError(f"{self.url} gave no answer ({error})") from None
        try:
            return json.loads(text)
        except ValueError:
            return text

    async def identify(self) -> None:
        """Learn which model the server has. Raises `ServerError` until it is ready."""
        await self.call("/health", timeout=10, method="get")
        listed = await self.call("/v1/models", timeout=10, method="get")
        try:
            base = next(model for model in listed["data"] if not model.get("parent"))
            self.model, self.context_length = base["id"], base.get("max_model_len")
        except (TypeError, KeyError, StopIteration):
            raise ServerError(f"{self.url} lists no model") from None

    async def healthy(self) -> bool:
        try:
            await self.call("/health", timeout=30, method="get")
        except ServerError:
            return False
        return True

    async def close(self) -> None:
        await self._client.close()
