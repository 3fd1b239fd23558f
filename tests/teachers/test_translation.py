from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.data.chat import Chat
from flash.errors import InputError, RunError
from flash.teachers.scoring import IMPOSSIBLE, Request, Scored
from flash.teachers.translation import Translator
from tests import tiny
from tests.teachers import tokenizer_kinds as kinds
from tests.teachers.tokenizer_kinds import END, END_OF_TEXT, SPACED, START

MESSAGES = [{"role": "user", "content": "the the"}]
PADDING = 5000
KINDS = {
    "bytes": lambda: kinds.byte_level(merges=0),
    "bpe": kinds.byte_level,
    "prefix space": lambda: kinds.byte_level(merges=12, prefix_space=True),
    "metaspace": kinds.sentencepiece,
    "legacy": lambda: kinds.sentencepiece(legacy=True),
    "unigram": kinds.unigram,
    "words": lambda: kinds.unigram(drops_spaces=True),
    "nfc": lambda: kinds.byte_level(merges=20, normaliser="nfc"),
    "harsh": lambda: kinds.byte_level(merges=25, normaliser="harsh"),
    "no fallback": lambda: kinds.sentencepiece(byte_fallback=False),
    "spaced": lambda: kinds.sentencepiece(template=SPACED),
}
FAITHFUL = [
    ("bytes", "bpe"),
    ("bpe", "prefix space"),
    ("bpe", "metaspace"),
    ("bpe", "legacy"),
    ("bpe", "unigram"),
    ("metaspace", "bpe"),
    ("legacy", "bytes"),
]
LOSSY = [
    ("bpe", "nfc"),
    ("bpe", "harsh"),
    ("metaspace", "harsh"),
    ("bpe", "no fallback"),
]
FRAGMENTS = [
    "the",
    " the",
    " cat",
    "at",
    " ",
    "  ",
    "\n",
    "é",
    "日本",
    "語",
    "🙂",
    "12",
    "<|im_end|>",
]
CHANGED = ["e\u0301", "ﬁ", "T", "İ", "▁", "\ufffd", "½"]
INVALID = [b"\xff", b"\xe6\x97", b"\x80"]


@cache
def tokenizer(kind):
    return KINDS[kind]()


@cache
def translator(student, teacher):
    return Translator(Chat(tokenizer(student)), Chat(tokenizer(teacher)), [END], [END_OF_TEXT, END])


@cache
def spellings(kind):
    """Each text token's bytes, worked out apart from the code under test."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = tokenizer(kind).get_vocab()

    def spell(piece):
        if "Ġ" in vocabulary:
            return bytes(byte_of[letter] for letter in piece)
        if piece.startswith("<0x"):
            return bytes([int(piece[3:5], 16)])
        return piece.replace("▁", " ").encode()

    return {token: spell(piece) for piece, token in vocabulary.items() if token > END}


def tokens_of(kind, *pieces):
    token_of = {piece: token for token, piece in spellings(kind).items()}
    return [token_of[piece.encode() if isinstance(piece, str) else piece] for piece in pieces]


def letters(text):
    return tokens_of("bytes", *(bytes([byte]) for byte in text.encode()))


def any_tokenisation(kind, raw, random):
    tokens = []
    while raw:
        fitting = [token for token, piece in spellings(kind).items() if raw.startswith(piece)]
        tokens.append(random.choice(sorted(fitting)))
        raw = raw[len(spellings(kind)[tokens[-1]]) :]
    return tokens


def outcome(student, teacher, completion):
    """The pieces sent, and the signal of a teacher that gives each token minus its length."""
    translation = translator(student, teacher).translate([START], MESSAGES, None, completion)
    if translation is None:
        return None, None
    request = translation.request
    sent = [spellings(teacher).get(token, token) for token in request.tokens[request.start :]]
    lengths = [len(piece) if isinstance(piece, bytes) else 100 for piece in sent]
    return sent, translation.signal(Scored(-np.array(lengths, np.float32)))


def boundaries(pieces):
    return set(np.cumsum([len(piece) for piece in pieces]).tolist())


@pytest.mark.parametrize(("student", "teacher"), FAITHFUL)
@settings(max_examples=40)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=10), st.randoms())
def test_spans_end_at_every_shared_boundary_and_nowhere_else(student, teacher, fragments, random):
    raw = "".join(fragments).encode()
    completion = any_tokenisation(student, raw, random)
    pieces = [spellings(student)[token] for token in completion]
    sent, signal = outcome(student, teacher, completion)
    assert b"".join(sent) == raw
    shared = sorted(boundaries(pieces) & boundaries(sent))
    assert signal.spans.tolist() == np.searchsorted(shared, sorted(boundaries(pieces))).tolist()
    assert (-signal.span_logprobs).tolist() == np.diff([0, *shared]).tolist()


@pytest.mark.parametrize(("student", "teacher"), FAITHFUL + LOSSY)
@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from([*map(str.encode, FRAGMENTS + CHANGED), *INVALID, START, PADDING]),
        max_size=10,
    ),
    st.randoms(),
)
def test_a_span_is_scored_by_tokens_that_spell_its_own_bytes(student, teacher, fragments, random):
    completion = []
    for fragment in fragments:
        is_text = isinstance(fragment, bytes)
        completion += any_tokenisation(student, fragment, random) if is_text else [fragment]
    translation = translator(student, teacher).translate([], MESSAGES, None, [*completion, END])
    sent = translation.request.tokens[translation.request.start :]
    # Scoring one token at a time shows which span each counts towards.
    signals = [translation.signal(Scored(row)) for row in np.eye(len(sent), dtype=np.float32)]
    counts = np.array([signal.span_logprobs for signal in signals])
    spans = signals[0].spans
    last = counts.shape[1] - 1
    assert counts.sum(axis=1).max() == 1
    assert sorted(spans[spans >= 0]) == spans[spans >= 0].tolist()
    assert (spans[-1], np.compress(counts[:, last], sent).tolist()) == (last, [END])
    for span in range(last):
        said = [spellings(student)[token] for token in np.compress(spans[:-1] == span, completion)]
        heard = [spellings(teacher)[token] for token in np.compress(counts[:, span], sent)]
        assert b"".join(said) == b"".join(heard) != b""


def test_the_teacher_reads_its_own_template_and_its_own_end_of_turn():
    template = "{{ tools }}:" + kinds.CHATML
    teacher = Chat(kinds.sentencepiece(template=template, eos="<|endoftext|>"))
    subject = Translator(Chat(tokenizer("bytes")), teacher, [END_OF_TEXT], [END_OF_TEXT, END])
    tools = [{"name": "add"}]
    request = subject.translate([START], MESSAGES, tools, [*letters("cat"), END_OF_TEXT]).request
    assert not subject.is_direct
    assert teacher.tokenizer.decode(request.tokens[: request.start]).lstrip() == (
        f"{tools}:<|im_start|>user\nthe the<|im_end|>\n<|im_start|>assistant\n"
    )
    assert teacher.tokenizer.decode(request.tokens[request.start :]) == "cat<|im_end|>"


def test_a_teacher_without_a_template_ends_with_its_end_of_text():
    teacher = Chat(kinds.byte_level(template=None, eos="<|endoftext|>"))
    subject = Translator(Chat(tokenizer("bytes")), teacher, [END], [END_OF_TEXT])
    request = subject.translate([START], MESSAGES, None, [END]).request
    assert request == Request([*tokens_of("bpe", "the", " the"), END_OF_TEXT], 2)


def test_a_character_split_by_the_student_is_one_span():
    sent, signal = outcome("bytes", "metaspace", [*letters("é!"), END])
    assert sent == ["é".encode(), b"!", END]
    assert signal.spans.tolist() == [0, 0, 1, 2]
    assert signal.span_logprobs.tolist() == [-2, -1, -100]
    assert (signal.spans.dtype, signal.span_logprobs.dtype) == (np.int32, np.float32)


def test_invalid_bytes_cost_only_their_own_signal():
    completion = tokens_of("bpe", "the", b"\xff", " the", b"\xe6")
    _, signal = outcome("bpe", "metaspace", completion)
    assert signal.spans.tolist() == [0, -1, 1, -1]
    assert signal.span_logprobs.tolist() == [-3, -4]


@pytest.mark.parametrize(
    ("teacher", "text", "spans"),
    [
        ("nfc", "1e\u03012", [0, -1, -1, -1, 1]),
        ("harsh", "1X2", [0, -1, 1]),
        ("harsh", "1ﬁ2", [0, -1, -1, -1, 1]),
        ("harsh", "Xß", [-1, 0, 1]),
        ("no fallback", "1ß2", [0, -1, -1, 1]),
        ("metaspace", "1▁2", [0, -1, -1, -1, 1]),
    ],
)
def test_only_what_the_teacher_changes_goes_without_signal(teacher, text, spans):
    assert outcome("bytes", teacher, letters(text))[1].spans.tolist() == spans


def test_a_teacher_that_splits_on_whitespace_still_sees_the_spaces():
    sent, signal = outcome("bpe", "words", tokens_of("bpe", "the", " the"))
    assert (sent, signal.spans.tolist()) == ([b" the", b" the"], [0, 1])


def test_special_and_padding_tokens_are_not_sent_as_text():
    sent, signal = outcome("bytes", "bpe", [START, *letters("1"), PADDING, *letters("!")])
    assert sent == [b"1", b"!"]
    assert signal.spans.tolist() == [-1, 0, -1, 1]


def test_an_added_token_that_is_not_special_is_text():
    student = kinds.byte_level(merges=0)
    student.add_tokens(["<é>"])
    teacher = Chat(tokenizer("metaspace"))
    subject = Translator(Chat(student), teacher, [END], [END])
    request = subject.translate([START], MESSAGES, None, [len(student) - 1]).request
    assert teacher.decode(request.tokens[request.start :]) == "<é>"


def test_a_teacher_that_opens_replies_with_a_space_gets_one():
    sent, signal = outcome("bpe", "spaced", tokens_of("bpe", "the", " the"))
    assert sent == [b" the", b" the"]
    assert signal.spans.tolist() == [0, 1]


def test_the_space_that_opens_the_students_reply_is_not_sent():
    sent, signal = outcome("spaced", "bpe", tokens_of("spaced", " the", " the"))
    assert (sent, signal.spans.tolist()) == ([b"the", b" the"], [0, 1])
    sent, signal = outcome("spaced", "bpe", tokens_of("spaced", " ", "1"))
    assert (sent, signal.spans.tolist()) == ([b"1"], [0, 0])


@pytest.mark.parametrize("teacher", ["bytes", "bpe"])
@pytest.mark.parametrize("completion", [[], [PADDING]])
def test_nothing_to_score(teacher, completion):
    assert translator("bytes", teacher).translate([START], MESSAGES, None, completion) is None


@pytest.mark.parametrize("teacher", ["bytes", "bpe"])
def test_the_context_must_have_room_for_one_more_token(teacher):
    def translate(context):
        chats = Chat(tokenizer("bytes")), Chat(tokenizer(teacher))
        subject = Translator(*chats, [END], [END], context)
        return subject.translate([START], MESSAGES, None, letters("the"))

    request = translate(None).request
    assert translate(len(request.tokens) + 1).request == request
    assert translate(len(request.tokens)) is None


def test_a_tokenizer_whose_bytes_are_unknown_is_refused():
    with pytest.raises(InputError, match=r"the teacher's is neither.*teacher\.model"):
        Translator(Chat(tokenizer("bpe")), Chat(kinds.word_piece()), [END], [END])


def test_a_prompt_that_the_teachers_template_refuses_says_why():
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    )
    teacher = Chat(kinds.sentencepiece(template=template + kinds.CHATML))
    subject = Translator(Chat(tokenizer("bytes")), teacher, [END], [END])
    with pytest.raises(RunError, match="teacher's chat template refuses a prompt: No system role"):
        subject.translate([START], [{"role": "system", "content": "Hi"}], None, letters("a"))


def test_the_same_vocabulary_sends_the_students_own_ids_but_none_that_the_teacher_lacks():
    student = kinds.byte_level()
    student.add_tokens(["<rare>"])
    rare = len(student) - 1
    subject = Translator(Chat(student), Chat(tokenizer("bpe")), [END], [END])
    translation = subject.translate([START, rare, 9], MESSAGES, None, [7, rare, 8, PADDING, END])
    assert subject.is_direct
    assert translation.request == Request([START, 9, 7, 8, END], 2)
    signal = translation.signal(Scored(np.array([-1, -2, -3], np.float32)))
    assert signal.spans.tolist() == [0, -1, 1, -1, 2]
    assert signal.span_logprobs.tolist() == [-1, -2, -3]
    assert signal.top_tokens is None


def test_alternatives_that_the_student_lacks_get_no_probability():
    translation = translator("bpe", "bpe").translate([START], MESSAGES, None, [7, 8])
    top_tokens = np.array([[7, 5, 6], [PADDING, 9, 8]], np.int32)
    top_logprobs = np.array([[-1, -2, -3], [-1, -2, -3]], np.float32)
    signal = translation.signal(Scored(np.array([-1, -3], np.float32), top_tokens, top_logprobs))
    assert signal.top_tokens.tolist() == [[7, 5, 6], [9, 8, 0]]
    assert signal.top_logprobs.tolist() == [[-1, -2, -3], [-2, -3, IMPOSSIBLE]]


def test_the_teacher_gets_a_rows_template_settings_and_prefill(tmp_path):
    teacher = Chat(tiny.save_tokenizer(tmp_path, merges=[("x", "y")], reverse=True))
    pair = Translator(Chat(tokenizer("bytes")), teacher, [END], [tiny.END])
    begun = [*MESSAGES, {"role": "assistant", "content": "the ", "prefix": True}]

    def asked(messages, *settings):
        request = pair.translate([], messages, None, letters("cat"), *settings).request
        return teacher.spell(request.tokens).partition("assistant\n")[2]

    assert asked(MESSAGES, {"enable_thinking": False}) == "<think></think>cat"
    assert (asked(MESSAGES), asked(begun)) == ("cat", "the cat")
