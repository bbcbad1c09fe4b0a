"""How much of a transfer is left for the decode worker to wait for after the last chunk."""

import random

import uvloop

from twinpool.bench.served import DEFAULT_MODEL, ready_url, running, stream_all, workers

CHUNK, CHUNKS, PROMPTS = 128, 8, 4


def main() -> None:
    flags = ("--port", "0", "--local-prefill", "never", "--max-num-batched-tokens", str(CHUNK))
    with running("serve", DEFAULT_MODEL, *flags) as process:
        url = ready_url(process)
        for _ in range(PROMPTS):
            uvloop.run(stream_all(url, [random.choices(range(1000, 30000), k=CHUNK * CHUNKS)], 2))
        (decode,) = [worker for worker in workers(url) if worker["role"] == "decode"]
    waited_ms, whole_ms = (
        decode[name] / PROMPTS * 1e3 for name in ("hand_off_seconds", "pull_seconds")
    )
    print(
        f"After the last of {CHUNKS} chunks the decode worker waits {waited_ms / whole_ms:.0%} of"
        f" the transfer's time ({waited_ms:.1f} of {whole_ms:.1f} ms,"
        f" over {decode['links'][0]['transport']})"
    )


if __name__ == "__main__":
    main()
