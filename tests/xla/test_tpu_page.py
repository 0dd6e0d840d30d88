from manual import DOCS, follow


def test_a_reader_can_follow_the_page():
    follow(DOCS / "tpu.md")
