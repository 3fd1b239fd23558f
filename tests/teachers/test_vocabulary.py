from flash.teachers.vocabulary import same_vocabulary
from tests.teachers.tokenizer_kinds import byte_level, sentencepiece


def extended(*pieces, **options):
    tokenizer = byte_level(**options)
    tokenizer.add_tokens(list(pieces), special_tokens=True)
    return tokenizer


def test_the_template_does_not_matter():
    assert same_vocabulary(byte_level(), byte_level(template=None))


def test_either_side_may_have_added_tokens_at_the_end():
    assert same_vocabulary(byte_level(), extended("<a>", "<b>"))
    assert same_vocabulary(extended("<a>", "<b>"), extended("<a>"))


def test_equal_size_with_different_pieces_differs():
    student, teacher = extended("<a>"), extended("<b>")
    assert len(student) == len(teacher)
    assert not same_vocabulary(student, teacher)


def test_another_kind_differs():
    assert not same_vocabulary(byte_level(), sentencepiece())


def test_further_merges_differ_because_text_is_cut_differently():
    assert not same_vocabulary(byte_level(merges=10), byte_level(merges=30))
    assert not same_vocabulary(byte_level(merges=30), byte_level(merges=10))


def test_the_teacher_must_have_the_tokens_of_every_conversation():
    assert not same_vocabulary(byte_level(eos="<stop>"), byte_level())
    student = extended("<turn>", template="<turn>{{ messages[0].content }}")
    assert not same_vocabulary(student, byte_level())
