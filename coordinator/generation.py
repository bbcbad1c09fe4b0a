"""What every API dialect shares: checking a request, submitting it, and collecting its text."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from twinpool.coordinator.detokenizer import Detokenizer, StopStrings
from twinpool.coordinator.links import WorkerLinks
from twinpool.coordinator.request import Finish, Request, RequestError
from twinpool.coordinator.text import Codec
from twinpool.protocol.checkpoint import Checkpoint
from twinpool.protocol.hashing import BlockHash, extend_hashes
from twinpool.protocol.messages import Job, Sampling

# Spreads the seeds of one request's choices, so that they do not meet those of seed + 1.
CHOICE_SEED_STRIDE = 0x9E3779B97F4A7C15

Piece = tuple[int, str, Finish | None, int]  # (choice, text, finish, token)


@dataclass(frozen=True, slots=True)
class Options:
    sampling: Sampling
    seed: int | None = None
    n: int = 1
    max_tokens: int | None = None  # None: as many as the context allows.
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    salt: bytes = b""  # Only requests with equal salts share cached blocks.
    priority: int = 0
    ttft_s: float | None = None
    itl_s: float | None = None


class Generation:
    """The choices of one HTTP request, and the text that its response has yet to take."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.unfinished = 0
        self._pieces: list[Piece] = []
        self._sink: Callable[[Piece], None] | None = None
        self._error: RequestError | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self.leaders: list[Request] = []

    @property
    def prompt_tokens(self) -> int:
        return sum(each.job.prompt_len for each in self.leaders)

    @property
    def completion_tokens(self) -> int:
        return sum(len(each.tokens) - each.job.prompt_len for each in self.requests)

    @property
    def cached_tokens(self) -> int:
        return sum(each.cached_tokens for each in self.leaders)

    async def take(self) -> list[Piece]:
        """Everything since the last call, as soon as there is anything. Empty at the end."""
        while not self._pieces and self.unfinished:
            if self._error:
                raise self._error
            self._waiter = self._loop.create_future()
            await self._waiter
        pieces, self._pieces = self._pieces, []
        return pieces

    async def forward(self, sink: Callable[[Piece], None]) -> None:
        """Hand each piece to `sink` the moment it exists, until the end."""
        self._sink = sink
        for piece in self._pieces:
            sink(piece)
        self._pieces.clear()
        await self.take()

    def put(self, piece: Piece) -> None:
        (self._sink or self._pieces.append)(piece)
        if piece[2]:
            self.unfinished -= 1
        if piece[2] or not self._sink:
            self._wake()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Choice:
    """Listens to one request, and turns its tokens into pieces."""

    __slots__ = ("_detokenizer", "_generation", "_index", "_stops")

    def __init__(
        self, generation: Generation, index: int, detokenizer: Detokenizer, stop: Sequence[str]
    ) -> None:
        self._generation, self._index, self._detokenizer = generation, index, detokenizer
        self._stops = StopStrings(stop) if stop else None

    def on_token(self, token: int, finish: Finish | None) -> bool:
        text = "" if finish is Finish.STOP else self._detokenizer.add(token)
        if finish:
            text += self._detokenizer.flush()
        if stops := self._stops:
            text = stops.add(text)
            if stops.matched:
                self._generation.put((self._index, text, Finish.STOP, token))
                return True
            if finish:
                text += stops.flush()
        self._generation.put((self._index, text, finish, token))
        return False

    def on_error(self, error: RequestError) -> None:
        self._generation.fail(error)


class Generator:
    def __init__(self, checkpoint: Checkpoint, codec: Codec, links: WorkerLinks) -> None:
        self.codec = codec
        self._checkpoint, self._links, self._dispatcher = (
            checkpoint,
            links,
            links.cluster.dispatcher,
        )

    @property
    def max_len(self) -> int:
        """The model's limit, or less where no worker's pool is that large."""
        limit = self._checkpoint.max_len
        return min(limit, self._dispatcher.roster.longest_context or limit)

    async def start(self, encode: Callable[[], list[list[int]]], options: Options) -> Generation:
        """`encode` gives the prompts. It runs on another thread, as does hashing them."""
        arrived_s, max_len = time.monotonic(), self.max_len
        prepared = await asyncio.to_thread(
            lambda: [self._prepare(prompt, options, max_len) for prompt in encode()]
        )
        generation = Generation()
        prompts = [
            [self._choice(generation, prompt, hashes, job, options) for _ in range(options.n)]
            for prompt, hashes, job in prepared
        ]
        generation.requests = [request for choices in prompts for request in choices]
        generation.leaders = [choices[0] for choices in prompts]
        try:
            self._dispatcher.submit(prompts, arrived_s, time.monotonic())
        finally:
            self._links.flush()
        return generation

    def cancel(self, generation: Generation) -> None:
        for request in reversed(generation.requests):  # Followers first, or they would be queued.
            self._dispatcher.cancel(request, time.monotonic())
        self._links.flush()

    def _prepare(
        self, prompt: list[int], options: Options, max_len: int
    ) -> tuple[list[int], list[BlockHash], Job]:
        vocab = self._checkpoint.config.vocab_size
        if not prompt:
            raise RequestError(400, "the prompt is empty", "prompt")
        wanted = len(prompt) + (options.max_tokens or 1)
        if wanted > max_len:
            raise RequestError(
                400,
                f"the maximum context length is {max_len} tokens, but the prompt has {len(prompt)}"
                f" and the answer needs {options.max_tokens or 1}",
                code="context_length_exceeded",
            )
        if not 0 <= min(prompt) <= max(prompt) < vocab:
            raise RequestError(400, f"token ids must be from 0 to {vocab - 1}", "prompt")
        job = Job(
            prompt_len=len(prompt),
            max_len=wanted if options.max_tokens else max_len,
            sampling=options.sampling,
            stop_ids=frozenset() if options.ignore_eos else self.codec.eos_ids,
            salt=options.salt,
            priority=options.priority,
        )
        hashes: list[BlockHash] = []
        extend_hashes(hashes, prompt, self._dispatcher.roster.block_size, job.salt, len(prompt))
        return prompt, hashes, job

    def _choice(
        self,
        generation: Generation,
        prompt: list[int],
        hashes: list[BlockHash],
        job: Job,
        options: Options,
    ) -> Request:
        index = generation.unfinished
        generation.unfinished += 1
        seed = secrets.randbits(63) if options.seed is None else options.seed
        seed = (seed + index % options.n * CHOICE_SEED_STRIDE) % (1 << 63)
        job = replace(job, sampling=replace(job.sampling, seed=seed))
        detokenizer = Detokenizer(self.codec.vocabulary, prompt)
        listener = Choice(generation, index, detokenizer, options.stop)
        ttft_s = options.ttft_s or self._dispatcher.settings.ttft_s
        itl_s = options.itl_s or self._dispatcher.settings.itl_s
        open_ended = options.max_tokens is None
        return Request(job, prompt.copy(), hashes.copy(), listener, ttft_s, itl_s, open_ended)
