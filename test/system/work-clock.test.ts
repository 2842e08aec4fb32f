import { WorkClock } from '../../system/work-clock';

beforeEach(() => jest.useFakeTimers());
afterEach(() => jest.useRealTimers());

/** A clock that has run for 2 s, stalled for 14 s, and run for 1 s more. */
function afterStall() {
  let isStalled = false;
  const clock = new WorkClock(() => isStalled);
  for (const ms of [2000, 14_000, 1000]) {
    jest.advanceTimersByTime(ms);
    isStalled = !isStalled;
  }
  clock.stop();
  return clock;
}

test.each([
  ['did not notice the stall', 17_000, 3000],
  ['left the stall out', 3000, 3000],
  ['began 5 s earlier, under another worker', 22_000, 8000],
  ['was forged', 0, 3000],
])("a stall is not charged when the sandbox's own timing %s", (_, timedMs, chargedMs) => {
  expect(afterStall().orLonger(timedMs)).toBe(chargedMs);
});
