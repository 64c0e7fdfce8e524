"""The main job on learnt weights and real text. Exits with 1 if a check fails.

It trains a small Qwen3.5 with its MTP head, serves it, and compares it with transformers. It then kills inferd and
kvd, and asks again from RAM and from disk. Last, it compares SmolLM2's first published layers with transformers.

python -m benchmarks.real_weights FOLDER [--seconds N] [--smollm2 FOLDER] [--device cpu --tokens N]
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.real_weights import corpus, serving, smollm2, training
from benchmarks.real_weights.serving import Prompt, Round
from inferd.bench.launch import ServerProcess

PERPLEXITY_TOLERANCE = 0.005
BF16_ERROR_FACTOR = 1.5
"""inferd's logprobs may be so many times as far from float32's as transformers' own are in bf16."""
MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": training.DRAFTS})]
NO_KVD = ["--kv-offloading-size", "0"]
VARIANTS = {"bf16": [], "fp8 KV": ["--kv-cache-dtype", "fp8"], "fp8 weights": ["--quantization", "fp8"]}
SAMPLINGS: dict[str, dict[str, Any]] = {"greedy": {}, "temperature 0.7": {"temperature": 0.7, "seed": 1}}


class Run:
    def __init__(self, device: str, stack: contextlib.ExitStack) -> None:
        self.device, self.stack = device, stack
        self.reply_tokens = 256 if device == "cuda" else 8
        self.failures = 0

    def check(self, holds: bool, claim: str) -> None:
        self.failures += not holds
        print(f"{'ok  ' if holds else 'FAIL'} {claim}", flush=True)

    def start(self, folder: Path, *flags: str) -> ServerProcess:
        limits = ["--max-num-seqs", "4", "--kv-cache-memory-bytes", "512M"]
        server = ServerProcess([str(folder), "--device", self.device, "--dtype", "bfloat16", *limits, *flags])
        self.stack.callback(server.stop)
        return server

    @torch.no_grad()
    def logprobs(self, model: Any, tokens: list[int]) -> torch.Tensor:
        """transformers', of every token but the first."""
        ids = torch.tensor([tokens], device=self.device)
        logits = model.to(self.device)(ids, use_cache=False).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()

    def perplexity(self, name: str, server: ServerProcess, texts: list[str], expected: torch.Tensor) -> None:
        got = torch.tensor([value for text in texts for value in serving.prompt_logprobs(server.wait_ready(), text)])
        change = math.expm1((expected - got).mean())
        claim = f"{name}: perplexity {math.exp(-got.mean()):.4f}, {change:+.3%} from transformers'"
        if name.startswith("bf16"):
            self.check(abs(change) <= PERPLEXITY_TOLERANCE, claim)
        else:
            print(f"     {claim}", flush=True)

    def rounds(self, server: ServerProcess, prompts: list[Prompt], salt: str = "") -> dict[str, Round]:
        server.wait_ready()
        return {
            name: serving.ask(server, prompts, self.reply_tokens, cache_salt=name + salt, logprobs=0, **fields)
            for name, fields in SAMPLINGS.items()
        }

    def compare_hits(self, tier: str, cold: dict[str, Round], restored: dict[str, Round]) -> None:
        for name, again in restored.items():
            missed = [reply.prompt_tokens - reply.cached_by_tier.get(tier, 0) for reply in again.replies]
            self.check(max(missed) <= 2 * 64, f"{name}, {tier}: the prompts hit but for {missed} tokens")
            self.check(again.answers == cold[name].answers, f"{name}, {tier}: the same replies and logprobs as cold")
            drafts = [(each.accepted, each.drafted) for each in (cold[name], again)]
            self.check(drafts[0] == drafts[1], f"{name}, {tier}: (accepted, drafted) cold and restored are {drafts}")

    def hybrid(self, folder: Path, tokens: int) -> None:
        pool, disk = (Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir=at))) for at in ("/dev/shm", None))

        def start_both() -> tuple[serving.Kvd, ServerProcess]:
            daemon = serving.Kvd(pool / "kvd", disk)
            self.stack.callback(daemon.kill)
            return daemon, self.start(folder, "--kvd", str(daemon.pool), "--always-load-hits", *MTP)

        others = {name: self.start(folder, *NO_KVD, *flags) for name, flags in VARIANTS.items()}
        daemon, server = start_both()
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        texts = [tokenizer.decode(tokenizer.encode(text).ids[:tokens]) for text in corpus.held_out()]
        passages, model = [tokenizer.encode(text).ids for text in texts], training.reference(folder)
        expected = torch.cat([self.logprobs(model, passage) for passage in passages])
        lengths = [len(passage) for passage in passages]
        print(f"     transformers, float32: perplexity {math.exp(-expected.mean()):.4f} on held-out {lengths} tokens")
        for name, each in (others | {"bf16 with MTP and kvd": server}).items():
            self.perplexity(name, each, texts, expected)

        prompts: list[Prompt] = [passage[: tokens // share] for passage, share in zip(passages, (1, 2, 3), strict=True)]
        past = [("user", "Write difflib.py"), ("assistant", texts[1][: 2 * tokens]), ("user", "Write queue.py")]
        prompts.append([{"role": role, "content": content} for role, content in past])
        cold = self.rounds(server, prompts)
        print(f"     The sampled chat reply begins {cold['temperature 0.7'].replies[-1].text[:300]!r}")
        self.gain(server, others["bf16"], prompts)
        for tier in ("ram", "disk"):
            daemon.run("flush")
            serving.kill(server)
            daemon.kill()
            if tier == "disk":
                daemon.run("purge")  # As a reboot would.
            daemon, server = start_both()
            self.compare_hits(tier, cold, self.rounds(server, prompts))

    def gain(self, drafting: ServerProcess, plain: ServerProcess, prompts: list[Prompt]) -> None:
        for name, fields in SAMPLINGS.items():
            runs = [
                [serving.ask(server, prompts, self.reply_tokens, **fields) for server in (drafting, plain)]
                for _ in range(3)
            ]
            rates = [statistics.median(each.tokens_per_s for each in column) for column in zip(*runs, strict=True)]
            print(
                f"     {name}: {runs[0][0].accepted / runs[0][0].drafted:.1%} of {training.DRAFTS} drafts accepted; "
                f"{rates[0]:.0f} tokens a second with MTP and {rates[1]:.0f} without, {rates[0] / rates[1]:.2f} times",
                flush=True,
            )

    def published_layers(self, folder: Path, server: ServerProcess, tokens: int) -> None:
        passage = json.loads((folder / smollm2.PASSAGE_FILE).read_text())[:tokens]
        (reply,) = serving.ask(server.wait_ready(), [passage], self.reply_tokens, logprobs=0, temperature=1).replies
        got = torch.tensor(serving.prompt_logprobs(server, passage) + reply.logprobs)
        models = [AutoModelForCausalLM.from_pretrained(folder, dtype=kind) for kind in (torch.float32, torch.bfloat16)]
        streams = []
        models[0].model.layers[-1].register_forward_hook(lambda _module, _inputs, stream: streams.append(stream.abs()))
        expected, rounded = (self.logprobs(model, passage + reply.tokens) for model in models)
        print(f"     SmolLM2: the largest activation is {streams[0].max() / streams[0].median():.0f} times the median")
        for phase, span in {"prefill": slice(len(passage) - 1), "decode": slice(len(passage) - 1, None)}.items():
            ours, theirs = ((values - expected)[span].square().mean().sqrt() for values in (got, rounded))
            claim = f"logprobs are {ours:.4f} from float32's (root mean square); transformers' in bf16, {theirs:.4f}"
            self.check(ours <= BF16_ERROR_FACTOR * theirs, f"SmolLM2's first {smollm2.LAYERS} layers, {phase}: {claim}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint; one that is already there is not trained again")
    parser.add_argument("--seconds", type=float, default=75, help="of training")
    parser.add_argument("--tokens", type=int, default=8500, help="in each held-out passage")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--smollm2", type=Path, help="what benchmarks.real_weights.smollm2 wrote; by default, the hub's"
    )
    arguments = parser.parse_args()
    if not (arguments.folder / "config.json").exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        print("Trained:", training.train(arguments.folder, arguments.device, arguments.seconds, arguments.tokens))
        torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        run = Run(arguments.device, stack)
        if (layers := arguments.smollm2) is None:
            smollm2.cut(layers := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        server = run.start(layers, "--skip-tokenizer-init", *NO_KVD)
        run.hybrid(arguments.folder, arguments.tokens)
        run.published_layers(layers, server, arguments.tokens)
    return int(run.failures > 0)


sys.exit(main())
