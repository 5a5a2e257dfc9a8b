import random
from collections import Counter

import numpy as np

from rl.buffers.deck import Deck, DeckState


def test_rows_stay_in_the_piles_they_were_moved_to():
    rng = random.Random(0)
    piles = np.array([rng.randrange(4) for _ in range(9)])
    deck = Deck(piles, 4, DeckState.fresh(9))
    for _ in range(500):
        row = rng.randrange(9)
        piles[row] = rng.randrange(4)
        deck.move(row, int(piles[row]))
        assert piles[deck.deal(int(piles[row]), rng)] == piles[row]
        assert [deck.pile_of(each) for each in range(9)] == piles.tolist()
        assert [deck.size(pile) for pile in range(4)] == np.bincount(piles, minlength=4).tolist()


def test_each_epoch_is_a_fair_shuffle():
    deck, rng = Deck(np.zeros(3, np.int8), 1, DeckState.fresh(3)), random.Random(0)
    epochs = Counter(tuple(deck.deal(0, rng) for _ in range(3)) for _ in range(3000))
    assert all(sorted(epoch) == [0, 1, 2] for epoch in epochs)
    assert len(epochs) == 6 and min(epochs.values()) > 420
