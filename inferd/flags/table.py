"""Every flag of `vllm serve` 0.36, the older ones that command lines still carry, and inferd's own.

Each works, is noted or is refused. The value of one that works goes to the field of the same name in `EngineConfig` or
`ServerSettings`; `settings.py` has the exceptions. `rows.py` explains the short notation for the other two kinds.
"""

import click

from inferd.api.settings import DEFAULT_MAX_IMAGES, DEFAULT_MAX_QUEUED
from inferd.flags import values
from inferd.flags.rows import Row, noted, refused, works
from inferd.flags.values import COUNT, SIZE, TOKENS, Named, Parsed

_FROM_TEMPLATE = "Drop the flag, and the chat template decides"
_STRINGS = Parsed("json", values.json_strings)
_OBJECT = Parsed("json", values.json_object)
_LEVELS = Named("debug", "info", "warning", "error", "critical", aliases={"trace": "debug"})

TABLE: list[Row] = [
    works("--model", metavar="MODEL", help="The same as the argument."),
    works("--config", metavar="FILE", help="A YAML file of flags. Those on the command line win."),
    # The server.
    works("--host", default="127.0.0.1", show_default=True),
    works("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."),
    works(
        "--api-key",
        "api_keys",
        type=Parsed("key", values.api_key),
        multiple=True,
        envvar=["INFERD_API_KEY", "VLLM_API_KEY"],
        help="Guards every route but /health and /ping. Each of several keys has a cache of its own.",
    ),
    works("--share-cache-between-keys", is_flag=True, help="Lets all API keys hit each other's prompts."),
    works(
        "--metrics-key",
        "metrics_keys",
        type=Parsed("key", values.api_key),
        multiple=True,
        envvar="INFERD_METRICS_KEY",
        help="Opens /metrics, /load and /version, and nothing else.",
    ),
    works("--public-metrics", is_flag=True, help="Those three routes need no key."),
    works(
        "--served-model-name",
        type=Parsed("name", values.model_name),
        multiple=True,
        help="The model's names in the API.  [default: MODEL]",
    ),
    works(
        "--max-num-queued-reqs",
        "max_queued",
        type=COUNT,
        metavar="N",
        help=f"Sequences that may run or wait.  [default: --max-num-seqs + {DEFAULT_MAX_QUEUED}]",
    ),
    works("--shutdown-timeout", "drain_s", type=click.IntRange(0, 1 << 20), help="Seconds to drain.  [default: 60]"),
    works("--ssl-certfile", metavar="FILE", help="Serves HTTPS with this certificate chain."),
    works("--ssl-keyfile", metavar="FILE", help="Its private key.  [default: in the same file]"),
    works("--ssl-ca-certs", metavar="FILE", help="The authorities of clients' certificates."),
    works("--ssl-cert-reqs", type=click.IntRange(0, 2), help="A client's certificate is 1: optional, 2: required."),
    works("--ssl-ciphers", metavar="LIST", help="For TLS 1.2, in OpenSSL's form."),
    works("--enable-ssl-refresh", is_flag=True, help="Reads the files again when they change."),
    works("--allowed-origins", type=_STRINGS, help='For browsers, such as ["https://chat.example"].  [default: none]'),
    works("--allowed-methods", type=_STRINGS, help='[default: ["*"]]'),
    works("--allowed-headers", type=_STRINGS, help='[default: ["*"]]'),
    works("--allow-credentials", is_flag=True, help="Browsers may send cookies and certificates."),
    # The log.
    works("--log-level", type=_LEVELS, help="[default: info]"),
    works("--no-enable-log-requests", is_flag=True, help="No line for each request."),
    works("--disable-uvicorn-access-log", is_flag=True, help="The same."),
    works("--uvicorn-log-level", type=_LEVELS, help="Above info, the same."),
    works(
        "--disable-access-log-for-endpoints",
        "unlogged_paths",
        type=Parsed("paths", lambda text: tuple(text.replace(",", " ").split())),
        help="The same for these paths, between commas.",
    ),
    # Text.
    works("--tokenizer", metavar="NAME", help="A hub name or a folder.  [default: MODEL]"),
    works("--tokenizer-revision", metavar="NAME", help="[default: --revision, for the model's own]"),
    works("--skip-tokenizer-init", is_flag=True, help="Serve token ids alone."),
    works("--chat-template", type=Parsed("file", values.template), help="A Jinja file, or the template itself."),
    works(
        "--tool-call-parser",
        type=Named(
            "hermes",
            "qwen3_coder",
            "gemma4",
            "llama3_json",
            aliases={"qwen3_xml": "qwen3_coder"},
            advice=_FROM_TEMPLATE,
        ),
        help="[default: from the chat template]",
    ),
    works(
        "--reasoning-parser",
        type=Named("qwen3", "gemma4", aliases={"deepseek_r1": "qwen3"}, advice=_FROM_TEMPLATE),
        help="[default: from the chat template]",
    ),
    works("--default-chat-template-kwargs", type=_OBJECT, help="The template's variables where a request is silent."),
    works(
        "--generation-config",
        type=Parsed("[auto|vllm|folder]", values.generation_config),
        help="The sampling defaults: the model's, neutral ones, or a folder's.",
    ),
    works(
        "--override-generation-config",
        type=Parsed("json", values.generation_overrides),
        help="Changes them. Its max_new_tokens caps every reply.",
    ),
    works("--seed", type=click.IntRange(0, (1 << 32) - 1), metavar="N", help="Seeds the requests that have no seed."),
    # Images.
    works("--language-model-only", is_flag=True, help="Refuse images, and leave the vision tower out of memory."),
    works(
        "--limit-mm-per-prompt",
        "max_images",
        type=Parsed("json", values.image_count),
        help=f'{{"image":N}}, where 0 is --language-model-only.  [default: {DEFAULT_MAX_IMAGES}]',
    ),
    works(
        "--mm-processor-kwargs",
        type=Parsed("json", values.processor_kwargs),
        help="An image's size: max_soft_tokens for Gemma, min_pixels and max_pixels for Qwen.",
    ),
    works(
        "--media-io-kwargs",
        type=Parsed("json", values.media_io_kwargs),
        help='{"image":{"rgba_background_color":[R,G,B]}}  [default: white]',
    ),
    works("--trust-request-mm-kwargs", is_flag=True, help="A request may set those two for itself."),
    works(
        "--allowed-media-domains",
        type=Parsed("host", values.host_name),
        multiple=True,
        help="Images may be fetched from these hosts.  [default: none]",
    ),
    works(
        "--allowed-local-media-path",
        type=click.Path(exists=True, file_okay=False),
        help="file:// addresses may name the images in this folder.",
    ),
    # The model.
    works("--revision", metavar="NAME", help="A hub model's branch, tag or commit."),
    works("--download-dir", metavar="DIR", help="The cache for the hub's files."),
    works("--hf-token", metavar="TOKEN", help="For the hub. HF_TOKEN does the same, and ps does not show it."),
    works("--hf-overrides", type=_OBJECT, help="Fields that replace those of config.json."),
    works("--device", type=Named("auto", "cpu", "cuda"), default="auto"),
    works(
        "--dtype",
        type=Named("auto", "float32", "bfloat16", "float16", aliases={"half": "float16", "float": "float32"}),
        default="auto",
        help="auto is float32 on a CPU, else the checkpoint's.",
    ),
    works("--kv-cache-dtype", type=Parsed("[auto|fp8]", values.kv_cache_dtype), default="auto"),
    works("--quantization", "-q", metavar="NAME", help="fp8 quantises at load.  [default: the checkpoint's]"),
    works(
        "--load-format",
        type=Parsed("[auto|dummy]", values.load_format),
        default="auto",
        help="dummy is random weights.",
    ),
    works("--attention-backend", type=Parsed("[auto|flashinfer|triton]", values.attention_backend), default="auto"),
    works("--enforce-eager", is_flag=True, help="No CUDA graphs."),
    works("--tensor-parallel-size", "-tp", type=COUNT, default=1, metavar="N", show_default=True),
    works(
        "--speculative-config",
        "-sc",
        "num_speculative_tokens",
        type=Parsed("json", values.speculative_tokens),
        help='{"method":"mtp","num_speculative_tokens":K}',
    ),
    # Limits and memory.
    works(
        "--max-model-len",
        type=Parsed("tokens", values.context_length),
        help="Prompt plus reply, or auto for the most that fits.  [default: the model's, or what fits a full batch]",
    ),
    works("--max-num-seqs", type=COUNT, default=256, metavar="N", show_default=True, help="The largest batch."),
    works("--max-num-batched-tokens", type=TOKENS, help="The most tokens in one step."),
    works("--gpu-memory-utilization", type=Parsed("share", values.share), default=0.9, show_default=True),
    works("--kv-cache-memory-bytes", type=SIZE, help="The engine's own cache, in place of what is left."),
    works("--no-enable-prefix-caching", is_flag=True, help="No request reuses another's work, and kvd is not used."),
    # kvd.
    works("--kvd", "kvd_dir", metavar="DIR", help="Attach to this daemon.  [default: start a private one]"),
    works("--always-load-hits", is_flag=True, help="Even where computing beats kvd's disk or remote tier."),
    works(
        "--kv-offloading-size",
        type=Parsed("gib", values.gib_as_bytes),
        help="The private daemon's RAM. 0 runs without kvd.",
    ),
    works(
        "--kv-transfer-config",
        type=Parsed("json", values.transfer_bytes),
        help="OffloadingConnector's cpu_bytes_to_use sizes it too.",
    ),
    works(
        "--kv-events-config",
        "kv_events",
        type=Parsed("json", values.kv_events),
        help='{"enable_kv_cache_events":true} tells routers which blocks this machine holds.',
    ),
    *noted(
        "always on in inferd",
        """--enable-auto-tool-choice --enable-prompt-tokens-details --enable-chunked-prefill --async-scheduling
        --enable-reasoning --enable-request-id-headers --enable-server-load-tracking""",
    ),
    *noted("inferd always serves by a request's priority, and then in order of arrival", "--scheduling-policy=fcfs"),
    *noted(
        "inferd never runs a checkpoint's code, and has one implementation of each model",
        "--trust-remote-code --code-revision= --model-impl=auto",
    ),
    *noted(
        "inferd keeps encoded images in kvd, and decodes only those that no cache covers",
        """--mm-processor-cache-gb= --mm-processor-cache-type= --mm-hasher-algorithm= --mm-shm-cache-max-object-size-mb=
        --mm-shm-cache-buffer-name= --disable-mm-preprocessor-cache --encoder-cache-size= --ec-manager-config=""",
    ),
    *noted(
        "inferd has one way to put an image into a prompt and through the vision tower",
        """--mm-encoder-tp-mode= --mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
        --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin= --mm-encoder-fp8-scale-save-every-wrap
        --interleave-mm-strings --skip-mm-profiling --mm-tensor-ipc= --mm-processor-device= --mm-ipc-gpu-memory-gb=
        --mm-device-do-normalize --disable-chunked-mm-input --enable-shm-tensor-arena""",
    ),
    *noted(
        "inferd refuses requests with video, sound or embeddings",
        "--enable-mm-embeds --video-pruning-rate= --video-pruning-method=",
    ),
    *noted(
        "inferd chooses its own kernels and CUDA graphs",
        """--compilation-config= --optimization-level= --performance-mode= --kernel-config= --attention-config=
        --cudagraph-capture-sizes... --max-cudagraph-capture-size= --ir-op-priority= --enable-flashinfer-autotune
        --monokernel --moe-backend= --linear-backend= --sparse-indexer-topk-backend= --gdn-prefill-backend=
        --kda-prefill-backend= --kda-decode-backend= --mamba-backend= --mamba-ssu-algorithm= --mamba-prefill-backend=
        --use-replayssm --replayssm-buffer-len= --kv-sharing-fast-prefill --use-fp64-gumbel --enable-cumem-allocator
        --jit-monitor-mode= --jit-monitor-verbose --structured-outputs-config.backend= --guided-decoding-backend=
        --max-seq-len-to-capture= --cuda-graph-sizes... --disable-cascade-attn --disable-async-output-proc""",
    ),
    *noted(
        "inferd lays out its own cache, in blocks of 64 tokens and with recurrent states in float32",
        """--block-size= --enable-extensible-kv-cache --prefix-caching-hash-algo= --prefix-cache-retention-interval=
        --swa-bounded-replay --mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-block-size= --prefix-match-unit=
        --enable-mamba-shared-prefix-checkpoint --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds=
        --disable-hybrid-kv-cache-manager --mamba-cache-mode= --swap-space= --use-v2-block-manager
        --preemption-mode=""",
    ),
    *noted(
        "they tune vLLM's scheduler, and inferd has its own",
        """--max-num-scheduled-tokens= --max-num-inflight-kv-loads= --max-async-kv-loads-per-step=
        --long-prefill-token-threshold= --long-prefill-token-threshold-adaptive --scheduler-reserve-full-isl
        --watermark= --prefill-schedule-interval= --enable-prefill-hold --prefill-hold-ttft-weight=
        --prefill-hold-max-wait= --cache-aware-admission-window= --cache-aware-admission-threshold=
        --async-scheduling-depth= --stream-interval= --num-scheduler-steps= --max-num-partial-prefills=
        --max-long-partial-prefills= --scheduler-delay-factor=""",
    ),
    *noted(
        "inferd starts its own processes, and splits every layer by --tensor-parallel-size",
        """--distributed-executor-backend= --distributed-timeout-seconds= --cpu-distributed-timeout-seconds=
        --disable-custom-all-reduce --enable-expert-parallel --enable-ep-weight-filter --all2all-backend=
        --all2all-timeout-seconds= --enable-eplb --eplb-config= --expert-placement-strategy= --enable-dbo
        --ubatch-size= --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule= --enable-hc-sp
        --enable-batch-sharded-sampling --decode-context-parallel-size=1 --dcp-comm-backend= --dcp-q-replicate
        --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size= --numa-bind --numa-bind-nodes...
        --numa-bind-cpus... --ray-workers-use-nsight --api-server-count=1 --renderer-num-workers=
        --disable-frontend-multiprocessing --worker-use-ray""",
    ),
    *noted(
        "inferd reads safetensors in its own way",
        """--safetensors-load-strategy= --safetensors-prefetch-num-threads= --safetensors-prefetch-block-size=
        --model-loader-extra-config= --ignore-patterns... --use-tqdm-on-load --release-weight-page-cache
        --pt-load-map-location= --shuffle-safetensors-files --max-parallel-loading-workers=
        --allow-deprecated-quantization""",
    ),
    *noted(
        "inferd keeps all weights on the GPU, and says at its start if they do not fit",
        """--cpu-offload-gb=0,0.0 --cpu-offload-params... --offload-backend=auto --offload-group-size=0
        --offload-num-in-group= --offload-prefetch-step= --offload-params...""",
    ),
    *noted(
        "inferd's metrics are a fixed set, and it has no traces or profiler",
        """--aggregate-engine-logging --show-hidden-metrics-for-version= --otlp-traces-endpoint=
        --collect-detailed-traces... --kv-cache-metrics --kv-cache-metrics-sample= --custom-histogram-buckets=
        --cudagraph-metrics --enable-layerwise-nvtx-tracing --enable-mfu-metrics --enable-logging-iteration-details
        --profiler-config= --watchdog-config= --log-error-stack --fail-on-environ-validation""",
    ),
    *noted(
        "inferd's HTTP server has limits of its own, and no documentation pages",
        "--h11-max-incomplete-event-size= --h11-max-header-count= --disable-fastapi-docs --enable-offline-docs",
    ),
    *noted(
        "they tune a feature that is not turned on",
        """--max-loras= --max-lora-rank= --max-expert-lora-rank= --lora-split-k-reduction= --lora-dtype=
        --enable-tower-connector-lora --max-cpu-loras= --fully-sharded-loras --lora-target-modules...
        --enable-lora-embedding-modules --specialize-active-lora --enable-mixed-moe-lora-format
        --enable-moe-shared-loras --max-lora-cls-labels= --data-parallel-address= --data-parallel-rpc-port=
        --data-parallel-backend= --data-parallel-coordinator-startup-timeout-seconds= --data-parallel-supervisor-port=
        --dp-supervisor-probe-interval-s= --dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold=
        --dp-sync-interval= --disable-nccl-for-dp-synchronization --elastic-ep-max-dp-size= --fault-tolerance-config=
        --master-addr= --master-port= --pp-microbatch-min-tokens= --sleep-mode-backend= --sleep-mode-offload-cudagraph
        --sleep-preserve-parameter-names... --enable-nccl-comm-suspend --cohere-is-reasoning-model --cohere-format=
        --enable-flash-late-interaction --endpoint-plugin-stop-timeout= --engram-config= --fingerprint-value=""",
    ),
    *noted(
        "inferd's log has one format, no periodic statistics, and never a prompt or a reply",
        "--disable-log-stats --max-log-len= --enable-log-outputs --enable-log-deltas --logging-config=",
    ),
    *refused(
        "inferd has no data parallelism. Start a server for each replica, on one kvd and behind a router",
        """--data-parallel-size=1 --data-parallel-size-local=1 --data-parallel-rank=0 --data-parallel-start-rank=0
        --data-parallel-hybrid-lb --data-parallel-external-lb --data-parallel-multi-port-external-lb
        --enable-elastic-ep --enable-fault-tolerance""",
    ),
    *refused(
        "inferd spreads a model only by --tensor-parallel-size. To use several machines, start it under torchrun",
        """--pipeline-parallel-size=1 --prefill-context-parallel-size=1 --nnodes=1 --node-rank=0 --headless
        --headless-client-handshake-address=""",
    ),
    *refused("choose the GPUs with CUDA_VISIBLE_DEVICES", "--device-ids="),
    *refused(
        "inferd has no LoRA. Merge the adapter into the weights", "--enable-lora --lora-modules... --default-mm-loras="
    ),
    *refused(
        "inferd only generates text, token by token. Keep vLLM for this model",
        """--runner=auto,generate --convert=auto,none --task=auto,generate --pooler-config= --diffusion-config=
        --mm-encoder-only --ec-transfer-config= --ec-events-config= --mm-tensor-refs-config=""",
    ),
    *refused(
        "inferd loads no plug-ins. Do this in a proxy, or keep vLLM",
        """--middleware= --tool-parser-plugin= --reasoning-parser-plugin= --io-processor-plugin= --tool-server=
        --logits-processors... --model-class-overrides= --worker-cls=auto --worker-extension-cls= --scheduler-cls=
        --additional-config=""",
    ),
    *refused(
        "inferd serves HTTP on --host and --port, at the root. Put a proxy in front of it",
        "--uds= --root-path=/ --grpc --grpc-port= --sse-keep-alive-interval=0",
    ),
    *refused(
        "inferd lacks the routes or fields that this turns on. Drop the flag if no client uses them",
        """--enable-tokenizer-info-endpoint --tokens-only --enable-scale-out --enable-prompt-token-ids
        --enable-prompt-embeds --trust-request-chat-template --enable-per-request-metrics
        --per-request-spec-decode-metrics=none --enable-return-routed-experts --return-sampling-mask
        --enable-trace-replay --aux-output-config= --fingerprint-mode=full,none --enable-sleep-mode
        --checkpoint-prepare-on-startup --weight-transfer-config= --model-share-config=""",
    ),
    *refused(
        "this changes prompts or replies in a way that inferd does not. Drop the flag if the default will do",
        """--chat-template-content-format=auto,string --response-role=assistant --return-tokens-as-token-ids
        --exclude-tools-when-tool-choice-none --tool-strict-level=auto,function,parameter --enable-force-include-usage
        --reasoning-effort-map= --anthropic-disabled-thinking-effort=auto --reasoning-config= --max-logprobs=20
        --logprobs-mode=raw_logprobs --masked-token-ids... --watermark-config= --structured-outputs-config=
        --disable-sliding-window""",
    ),
    *refused(
        "inferd reads Hugging Face's formats, from MODEL's own files. Serve a folder that holds the ones you want",
        "--tokenizer-mode=auto,hf,slow --config-format=auto,hf --hf-config-path=",
    ),
    *refused(
        "inferd quantises by --quantization fp8 and --kv-cache-dtype fp8 alone, or as the checkpoint says",
        "--quantization-config= --kv-cache-dtype-skip-layers... --calculate-kv-scales",
    ),
    *refused("vLLM dropped this too. Set rope_parameters with --hf-overrides", "--rope-scaling= --rope-theta="),
    *refused("kvd takes LMCache's place. Pass --kv-offloading-size or --kvd", "--kv-offloading-backend=native"),
    *refused("size the cache with --kv-cache-memory-bytes", "--num-gpu-blocks-override="),
    *refused(
        "inferd lacks this limit. It has --max-num-seqs, --max-num-queued-reqs and --max-model-len",
        "--max-num-active-seqs= --max-num-queued-tokens= --max-tokenize-tokens=",
    ),
]

ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--attention-config.backend": "--attention-backend",
    "--structured-outputs-config.reasoning_parser": "--reasoning-parser",
    "--logging-config.log_level": "--log-level",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-r": "--node-rank",
}
"""Other names for flags. A dotted name is one key of a JSON flag."""
