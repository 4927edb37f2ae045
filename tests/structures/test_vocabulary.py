from sgg.structures.vocabulary import Vocabulary


def test_lists_of_names_act_as_tuples_do():
    listed, known = Vocabulary(["cup", "man"], ["on"]), Vocabulary(("cup", "man"), ("on",))
    assert listed == known and hash(listed) == hash(known)
    assert listed.union(Vocabulary(("hat",), ())).objects == ("cup", "man", "hat")
