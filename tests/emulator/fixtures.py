"""Fixtures for tests of the emulator itself."""

import pytest

from .harness import Card


@pytest.fixture
def card(gpu):
    with Card() as opened:
        yield opened


@pytest.fixture
def emulator(gpu, real_gpu):
    if real_gpu:
        pytest.skip("needs the emulator")


@pytest.fixture
def emulated_card(emulator, card):
    return card
