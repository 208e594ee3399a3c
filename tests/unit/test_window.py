from resay.backends.broker.rabbitmq.window import Window
from resay.core.memory import BytePool


def prefetches(window):
    return [each.prefetch for each in window.subscriptions()]


def filled(size=400):
    window = Window(256, BytePool(1000))
    while window.admits(size):
        pass
    return window


def flow(window, size, count=64):
    for _ in range(count):
        assert window.admits(size)
        window.settled(size)


def test_a_full_window_passes_its_limit_by_one_message_and_stays_subscribed():
    window = filled()
    assert window.budget.used == 1200
    assert prefetches(window) == [1]


def test_a_narrow_window_subscribes_anew_only_when_it_has_room_for_more():
    window = filled()
    first = window.subscriptions()
    window.settled(400)
    assert window.admits(400)
    assert window.subscriptions() == first
    window.settled(400)
    assert window.subscriptions() != first


def test_it_widens_to_what_fits_and_then_to_its_whole_prefetch():
    window = filled(1000)
    window.settled(1000)
    flow(window, 20)
    assert prefetches(window) == [25]
    flow(window, 1)
    assert prefetches(window) == [256]


def test_another_queue_keeps_a_share_of_a_spent_budget():
    other = Window(256, filled().budget)
    assert [other.admits(40) for _ in range(3)] == [True, True, False]


def test_a_narrow_window_that_is_paused_has_no_subscription():
    window = filled()
    window.prefetches = []
    assert window.subscriptions() == []
