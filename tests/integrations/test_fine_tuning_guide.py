from manual import DOCS, follow


def test_a_reader_can_follow_the_guide():
    follow(DOCS / "guides" / "fine-tune.md")
