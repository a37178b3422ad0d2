import pickle

import pytest

from decoding.constraints.engines import MatcherCache, writer_factory


@pytest.mark.parametrize("engine", ["llguidance", "outlines"])
def test_a_spec_survives_serialisation_and_each_caller_gets_a_matcher_of_its_own(vocabulary, engine):
    writer, matchers = writer_factory(engine, vocabulary)(), MatcherCache(vocabulary)
    spec = writer.spec(writer.regex("a[0-9]"))
    received = pickle.loads(pickle.dumps(spec))
    assert received in {spec}
    first, second = matchers.get(received), matchers.get(spec)
    first.consume(vocabulary.encode("a1"))
    assert first.is_finished
    assert not second.is_finished
