from isn_controller.flows.burst import Burst


def test_a_few_flows_are_planned_at_once():
    assert not Burst().goes_on(63, 0.0)


def test_a_burst_is_planned_when_it_ebbs_and_the_next_is_counted_afresh():
    burst = Burst()
    looks = [500, 1000, 1010, 100, 100]
    waits = [burst.goes_on(count, n / 100) for n, count in enumerate(looks)]
    assert waits == [True, True, False, True, False]


def test_flows_that_never_stop_coming_are_planned_every_second():
    burst, unplanned, plans = Burst(), 0, []
    for look in range(13):
        if not burst.goes_on(unplanned := unplanned + 1000, look / 4):
            unplanned, plans = 0, [*plans, look / 4]
    assert plans == [1.0, 2.25]
