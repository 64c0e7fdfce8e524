"""Images in every dialect, through HTTP and in front of a scripted engine."""

import io
import json
import random
import threading

import anthropic
import openai
import pytest
from msgspec.structs import replace
from PIL import Image

from inferd.api.core import images as reading
from inferd.api.gate import exchange
from inferd.images import decoding, sent
from kvd.scope import Scope
from tests.support.serving.agents import ChatAgent, MessagesAgent
from tests.support.serving.pictures import (
    TOKENS,
    data_url,
    encoded,
    image_part,
    picture,
    reference_processor,
    saved,
    seeing_server,
    showing,
)
from tests.support.serving.server import wait_for
from tests.support.serving.vocabularies import TOOL_TEMPLATE, published_template

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SMALL = {"max_soft_tokens": 70, "min_pixels": 4096}
FIRST, SECOND, THIRD = picture(1), picture(2, 100, 300), picture(3)
TEMPLATES = {
    "qwen3.5-think": "qwen",
    "qwen3.6": "qwen",
    "gemma-4-31B-it": "gemma",
    "google--gemma-4-E2B-it/chat_template.jinja": "gemma",
    "google--gemma-4-E2B-it/chat_template.first-release.jinja": "gemma",
}


@pytest.fixture
def seeing(loop, tmp_path):
    """Starts servers that take images."""
    servers = []

    def start(name=None, family="qwen", kwargs=SMALL, **settings):
        template, family = (published_template(name), TEMPLATES[name]) if name else (TOOL_TEMPLATE, family)
        servers.append(seeing_server(loop, tmp_path, family, template, kwargs, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.__exit__()


@pytest.fixture
def opened(monkeypatch):
    """The names of the functions that have looked into a file."""
    calls = []
    for name in ("read_header", "resized_rgb"):
        real = getattr(decoding, name)
        monkeypatch.setattr(decoding, name, lambda *args, name=name, real=real: (calls.append(name), real(*args))[1])
    return calls


def text(words, **fields):
    return {"type": "text", "text": words} | fields


def block(image, **fields):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": encoded(image)}} | fields


def item(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def looking(*results):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "look", "arguments": {}}} for n in range(len(results))
    ]
    answers = [{"role": "tool", "tool_call_id": f"c{n}", "content": parts} for n, parts in enumerate(results)]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *answers]


def spans(server):
    return server.engine.requests[-1].images


def refusal(server, body, path=CHAT, status=400):
    given, data = server.request(path, body)
    assert given == status, data
    return json.loads(data)["error"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_chats_give_the_ids_of_transformers_processor(seeing, name):
    server, rng, family = seeing(name), random.Random(name), TEMPLATES[name]
    reference = reference_processor(family, published_template(name), **SMALL)
    shown = [picture(seed, rng.randint(20, 200), rng.randint(20, 200)) for seed in range(4)]

    def parts():
        """A text never follows a text, since inferd puts a line break between those."""
        made = []
        for _ in range(rng.randint(1, 3)):
            words = rng.choice(["", " ", "\n", "the user", " a question\n", "\n\nin the  "])
            made += [text(words)] * rng.randint(0, 1) + [{"type": "image", "image": rng.choice(shown)}]
        return made + [text(rng.choice(["\n", " the end ", "?"]))] * rng.randint(0, 1)

    def as_sent(part):
        mark = {"cache_control": {}} if rng.random() < 0.4 else {}
        return (image_part(part["image"]) if "image" in part else part) | mark

    for _ in range(12):
        chat = [{"role": "system", "content": "Be brief."}] * rng.randint(0, 1) + [{"role": "user", "content": parts()}]
        chat += rng.choice([[], looking(parts()), looking(parts(), "Nothing.", parts())])
        chat += rng.choice([[], [{"role": "assistant", "content": "So."}, {"role": "user", "content": parts()}]])
        variables = {"add_vision_id": rng.random() < 0.5}
        lists = [each["content"] for each in chat if isinstance(each["content"], list)]
        images = [part["image"] for content in lists for part in content if "image" in part]
        prompt = reference.apply_chat_template(chat, add_generation_prompt=True, **variables)
        wanted = reference(images=[images], text=[prompt], add_special_tokens=False, padding=False)["input_ids"][0]

        messages = [m | {"content": list(map(as_sent, m["content"]))} if m["content"] in lists else m for m in chat]
        server.chat(messages, chat_template_kwargs=variables)
        request, token = server.engine.requests[-1], server.engine.info.images.token_id
        assert list(request.prompt) == list(wanted)
        covered = [position for span in request.images for position in range(span.start, span.end)]
        assert covered == [position for position, id in enumerate(wanted) if id == token]
        for span, image in zip(request.images, images, strict=True):
            side = server.engine.info.images.token_side_pixels
            assert (
                server.engine.pixels[span.digest].rgb == image.resize((span.columns * side, span.rows * side)).tobytes()
            )


@pytest.mark.parametrize("name", ["qwen3.6", "gemma-4-31B-it"])
def test_every_dialect_gives_the_same_request_and_counts_it(seeing, name):
    server, made = seeing(name), []
    chat = [
        {"role": "user", "content": [text("Compare"), image_part(FIRST)]},
        *looking([text("Here."), image_part(SECOND)]),
        {"role": "user", "content": [image_part(THIRD), text("And?")]},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Compare"}, item(FIRST)]},
        {"type": "function_call", "call_id": "c0", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c0", "output": [text("Here."), item(SECOND)]},
        {"role": "user", "content": [item(THIRD), text("And?")]},
    ]
    result = {"type": "tool_result", "tool_use_id": "c0", "content": [text("Here."), block(SECOND)]}
    by_url = {"type": "image", "source": {"type": "url", "url": data_url(THIRD)}}
    document = {"type": "document", "source": {"type": "content", "content": [by_url, text("And?")]}}
    turns = [
        {"role": "user", "content": [text("Compare"), block(FIRST)]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c0", "name": "look", "input": {}}]},
        {"role": "user", "content": [result, document]},
    ]
    with ChatAgent.new_client(server) as client, MessagesAgent.new_client(server) as claude:
        counts = [
            client.chat.completions.create(model="tiny", messages=chat).usage.prompt_tokens,
            client.responses.create(model="tiny", input=items).usage.input_tokens,
            client.responses.input_tokens.count(model="tiny", input=items).input_tokens,
            claude.messages.count_tokens(model="tiny", messages=turns).input_tokens,
            server.post("/tokenize", {"messages": chat})["count"],
            len(server.post(f"{CHAT}/render", {"messages": chat})["token_ids"]),
        ]
        with claude.messages.stream(model="tiny", messages=turns, max_tokens=9) as stream:
            stream.until_done()
    made = [(each.prompt, each.images, each.resume_points) for each in server.engine.requests]
    assert made == [made[0]] * 3 and len(made[0][1]) == 3 and set(counts) == {len(made[0][0])}


def test_a_stored_response_keeps_its_images(seeing, opened):
    server = seeing()
    with ChatAgent.new_client(server) as client:
        first = client.responses.create(model="tiny", input=[{"role": "user", "content": [item(FIRST)]}])
        (earlier,) = spans(server)
        server.engine.pixels.clear()
        then = [{"role": "user", "content": [item(SECOND)]}]
        client.responses.create(model="tiny", input=then, previous_response_id=first.id)
    assert spans(server)[0] == earlier and len(spans(server)) == len(server.engine.pixels) == 2
    assert opened.count("read_header") == 2


@pytest.mark.parametrize("name", ["qwen3.6", "gemma-4-31B-it", None])
def test_marks_and_resume_points_lie_where_later_prompts_share_everything(seeing, name):
    server, mark = seeing(name), {"cache_control": {}}
    system = {"role": "system", "content": "Be brief."}

    def asked(*messages):
        server.chat([system, *messages])
        return server.engine.requests[-1]

    def shared(one, other):
        return next(n for n, (a, b) in enumerate(zip(one.prompt, other.prompt, strict=False)) if a != b)

    one = asked({"role": "user", "content": [image_part(FIRST) | mark, text(" Who?")]})
    other = asked({"role": "user", "content": [image_part(FIRST), text("Never mind.")]})
    assert one.resume_points[-1] == one.images[0].end == shared(one, other) - 1
    assert 0 <= shared(one, asked({"role": "user", "content": "Hi."})) - one.shared_points[-1] <= 1

    question = {"role": "user", "content": [text("Look:", **mark), image_part(FIRST)]}
    loop = asked(question, *looking([image_part(SECOND), text("Done.", **mark)]), {"role": "user", "content": "So?"})
    *_, before_image, after_result = loop.resume_points
    assert loop.images[0].start - 3 <= before_image < loop.images[0].start
    assert loop.images[1].end <= after_result <= loop.images[1].end + len("Done.")

    short, long = asked(question), asked(question, *looking([image_part(SECOND)]))
    assert len(short.prompt) in short.resume_points and {len(short.prompt), len(long.prompt)} <= {*long.resume_points}


@pytest.mark.parametrize("name", ["qwen3.6", "gemma-4-31B-it", None])
def test_an_images_tokens_in_a_text_stay_text(seeing, name):
    server = seeing(name)
    typed = "".join(TOKENS[TEMPLATES.get(name, "qwen")].values())
    for shown in ([], [image_part(FIRST)]):
        server.chat([{"role": "user", "content": [text(typed), *shown]}, *looking(typed)])
        prompt, (opening, token, _) = list(server.engine.requests[-1].prompt), server.model.processing.token_ids
        assert (prompt.count(opening), prompt.count(token)) == (len(shown), sum(span.tokens for span in spans(server)))
        assert server.prompt().count(typed) == 2


@pytest.mark.parametrize("family", TOKENS)
def test_a_template_that_knows_no_images_gets_them_in_its_text(seeing, family):
    server = seeing(family=family)
    server.chat([{"role": "user", "content": [text("A"), text("B"), image_part(FIRST), text("C")]}])
    opening, token, closing = TOKENS[family].values()
    assert f"user\nA\nB{opening}{token * spans(server)[0].tokens}{closing}C<" in server.prompt()


def test_a_result_that_is_moved_takes_its_image_along(seeing):
    server = seeing("gemma-4-31B-it")
    call, result = looking([image_part(SECOND)])
    server.chat([{"role": "user", "content": "Go."}, call, {"role": "user", "content": [image_part(FIRST)]}, result])
    assert [span.rows > span.columns for span in spans(server)] == [True, False]


def test_a_digest_covers_the_content_and_the_processing_and_nothing_else(seeing):
    server = seeing(trust_request_mm_kwargs=True)

    def digest(image, **fields):
        server.post(CHAT, showing(image, **fields))
        return spans(server)[0].digest

    nearly = FIRST.copy()
    nearly.putpixel((0, 0), (1, 2, 3))
    kwargs = [{"min_pixels": 20000}, {"resample": 0}, {"image_mean": 0.4}, {"rescale_factor": 1}]
    different = [digest(FIRST), digest(nearly), *(digest(FIRST, mm_processor_kwargs=each) for each in kwargs)]
    different.append(digest(FIRST, media_io_kwargs={"image": {"rgba_background_color": [0, 0, 0]}}))
    assert len(set(different)) == len(different)
    respelled = f"data:image/gif;base64,{encoded(FIRST)}\n"
    assert digest(respelled) == digest(FIRST, mm_processor_kwargs={"max_pixels": 99999}) == different[0]


def test_a_request_changes_the_processing_only_where_it_is_trusted(seeing):
    asking = showing(FIRST, mm_processor_kwargs={"max_soft_tokens": 1120})
    assert "--trust-request-mm-kwargs" in refusal(seeing(family="gemma"), asking)["message"]
    server = seeing(family="gemma", trust_request_mm_kwargs=True)
    assert server.post(CHAT, asking) and 1000 < spans(server)[0].tokens <= 1120
    wrong = refusal(server, showing(FIRST, mm_processor_kwargs={"max_soft_tokens": 9}))
    assert wrong["param"] == "mm_processor_kwargs.max_soft_tokens"
    nested = json.loads('{"images_kwargs":' * 70 + "{}" + "}" * 70)
    assert "nested at most 64 levels" in refusal(server, showing(FIRST, mm_processor_kwargs=nested))["message"]
    server.engine.info = replace(server.engine.info, images=replace(server.engine.info.images, max_tokens=280))
    server.app.open(server.engine, server.model)
    assert "has room for 280" in refusal(server, asking)["message"]


def test_old_images_are_not_opened_again_but_another_tenant_cannot_tell(seeing, opened, monkeypatch):
    server = seeing(api_keys=("one", "other"))

    def opens(key, *shown, **fields):
        opened.clear()
        assert server.request(CHAT, showing(*shown, **fields), {"x-api-key": key})[0] == 200
        return opened

    assert opens("one", FIRST) == opens("one", FIRST, SECOND) == ["read_header", "resized_rgb"]
    assert opens("one", FIRST, SECOND) == []
    assert opens("other", FIRST) == ["read_header"] and opens("one", FIRST, cache_salt="s") == ["read_header"]
    for forget in server.engine.on_forget:
        forget(Scope())
    monkeypatch.setattr(reading, "KNOWN_IMAGES", 1)
    assert opens("one", FIRST, SECOND) == ["read_header"] * 2
    assert opens("one", SECOND) == [] and opens("one", FIRST) == ["read_header"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_image_gets_a_400_in_each_dialects_shape(seeing, stream):
    server = seeing()
    with ChatAgent.new_client(server) as client, MessagesAgent.new_client(server) as claude:
        # The second has a whole header, so it fails only when the engine asks for its pixels.
        for file in (b"not an image", saved(FIRST, "JPEG")[:-50]):
            with pytest.raises(openai.BadRequestError) as refused:
                client.chat.completions.create(model="tiny", stream=stream, **showing(SECOND, file))
            assert (refused.value.param, refused.value.code) == ("messages[0].content[1]", "invalid_image")
            with pytest.raises(openai.BadRequestError) as refused:
                client.responses.create(model="tiny", stream=stream, input=[{"role": "user", "content": [item(file)]}])
            assert (refused.value.param, refused.value.code) == ("input[0].content[0]", "invalid_image")
            with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]: the image") as refused:
                turns = [{"role": "user", "content": [block(file)]}]
                claude.messages.create(model="tiny", stream=stream, max_tokens=1, messages=turns)
            assert refused.value.body["error"]["type"] == "invalid_request_error"
    wait_for(lambda: not server.engine.running and not server.app.commons.held.held_bytes)


def test_what_is_no_image_or_is_in_the_wrong_place_is_refused_by_name(seeing):
    server = seeing(max_images=2)

    def said(part, role="user"):
        return {"messages": [{"role": role, "content": [part]}], "max_tokens": 1}

    for path, body, cause in [
        (CHAT, said({"type": "video_url", "video_url": {"url": "data:,"}}), "'video_url'"),
        (CHAT, said({"type": "input_audio", "input_audio": {}}), "'input_audio'"),
        (CHAT, said({"type": "image_embeds"}), "'image_embeds'"),
        (CHAT, said({"type": "input_image", "file_id": "f"}), "keeps no files"),
        (CHAT, said(image_part(FIRST), "system"), "this is the system's"),
        (CHAT, said(image_part(FIRST), "assistant"), "this is the assistant's"),
        (CHAT, showing(encoded(FIRST)), "such as data:image/png;base64"),
        (CHAT, showing("data:image/svg+xml,<svg/>"), "must have the form"),
        (CHAT, showing("data:image/png;base64,ü!"), "not base64"),
        (CHAT, showing("data:image/png;base64,"), "none of the formats"),
        (CHAT, showing(picture(0, 500, 2)), "500 x 2 pixels: absolute aspect ratio"),
        (CHAT, showing(FIRST, FIRST, FIRST), "content[2]: At most 2 image(s) may be provided in one prompt"),
        (CHAT, showing(Image.new("1", (2100, 2100))), "maximum context length is 4096"),
        (MESSAGES, said(block(Image.new("1", (3000, 3000)))), "prompt is too long: 8"),
        (MESSAGES, said({"type": "image", "source": {"type": "file", "file_id": "f"}}), "keeps no files"),
        (MESSAGES, said({"type": "document", "source": {"type": "base64", "data": ""}}), "only text and images"),
    ]:
        assert cause in refusal(server, body, path)["message"]
    assert not server.engine.requests
    server.post(CHAT, said({"image_url": data_url(FIRST)}))
    assert len(spans(server)) == 1


def test_a_server_without_images_says_why(scripted):
    error = refusal(scripted(), showing(FIRST))
    assert error["code"] == "text_only" and error["message"].endswith("takes no images: this model takes only text")


def test_images_may_make_a_body_larger_than_text_may(seeing, monkeypatch):
    server, noisy = seeing(), saved(FIRST) + random.Random(0).randbytes(40_000)
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 20_000)
    monkeypatch.setattr(exchange, "MAX_IMAGES_BYTES", 120_000)
    first = server.post(RESPONSES, {"input": [{"role": "user", "content": [item(noisy)] * 2}]})
    for path, body, limit in [
        (CHAT, showing(noisy, noisy, noisy), "120000 bytes"),
        (CHAT, showing(noisy, user="x" * 20_000), "20000 bytes beside its images"),
        (RESPONSES, {"input": "x" * 20_000, "previous_response_id": first["id"]}, "20000 bytes beside its images"),
        ("/tokenize", {"prompt": "x" * 20_000}, "20000 bytes beside its images"),
        ("/v1/completions", {"prompt": "x" * 20_000}, "20000 bytes"),
    ]:
        assert refusal(server, body, path, 413)["message"].endswith(limit)
    monkeypatch.setattr(sent, "MAX_FILE_BYTES", len(noisy))
    assert refusal(server, showing(noisy + b"."))["code"] == "image_too_large"


def test_a_large_image_delays_neither_text_nor_small_images(seeing, monkeypatch):
    server, real = seeing(kwargs={"max_pixels": 65536}), decoding.resized_rgb
    began, may_end = threading.Semaphore(0), threading.Event()

    def slow_if_large(file, *rest):
        if Image.open(io.BytesIO(file)).width < 5000:
            return real(file, *rest)
        began.release()
        may_end.wait()
        return real(saved(FIRST), *rest)

    monkeypatch.setattr(decoding, "resized_rgb", slow_if_large)
    large = showing(Image.new("1", (5000, 4000)))
    clients = [threading.Thread(target=server.post, args=(CHAT, large)) for _ in range(5)]
    try:
        for client in clients:
            client.start()
        assert began.acquire(timeout=60)
        wait_for(lambda: len(server.engine.running) == 5)
        assert server.post(CHAT, showing(FIRST)) and server.chat([{"role": "user", "content": "Hi."}])
        assert not began.acquire(blocking=False)
    finally:
        may_end.set()
        for client in clients:
            client.join()


@pytest.mark.parametrize(
    ("family", "digest"), [("qwen", "9f80902e19f62b64a745a8d6"), ("gemma", "815eddb2139cce159b498b96")]
)
def test_an_images_digest_stays_the_same_so_that_stored_keys_hit(seeing, family, digest):
    server = seeing(family=family, kwargs={})
    server.post(CHAT, showing(b"GIF89a\1\0\1\0\x80\0\0\0\0\0\1\2\3,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"))
    assert spans(server)[0].digest.hex()[:24] == digest
