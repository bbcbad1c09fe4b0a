import json

from tests.support.processes import run


def test_bench_serve_measures_a_real_cluster(server):
    load = "--rate 8 --requests 6 --input-len 20-40 --output-len 8 --shared-prefix 64"
    flags = f"--url {server.url} {load} --ttft 1h --itl 1h --json"
    result = run("bench", "serve", *flags.split(), OPENAI_API_KEY="")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    (figures,) = report["runs"]
    assert (report["model"], figures["attainment"], figures["output_tokens"]) == ("tiny", 1, 48)
    assert figures["cached_tokens"] >= 64
    server.assert_clean()
