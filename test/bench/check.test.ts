import { describe, expect, test } from '@jest/globals';
import { checkTrial } from '../../bench/chaos/check';
import { planFaults, SHARES, sharesOf } from '../../bench/chaos/plan';

/** The conversation after these samples, one for each turn. */
const history = (...samples) =>
  samples.flatMap((sample, turn) => [
    { role: 'assistant', content: `${turn}:sample-${sample}` },
    {
      role: 'tool',
      content: samples
        .slice(0, turn + 1)
        .map((each, at) => `${at}:sample-${each}`)
        .join('\n'),
    },
  ]);
const call = (at, worker, sample, ...before) => ({
  at,
  worker,
  sample,
  turn: before.length,
  messages: history(...before),
});

const SCORED = {
  status: 'scored',
  reward: 1,
  rewards: { repeats: 0 },
  finished_at: new Date(50_000).toISOString(),
};
const TRIAL = { id: 't', result: SCORED, resultAt: 50_000, messages: history(1, 2) };
const CALLS = [call(1, 'a', 1), call(2, 'a', 2, 1)];

const found = (trial, calls = CALLS, takeovers = []) =>
  checkTrial({ ...TRIAL, ...trial }, TRIAL, calls, takeovers).map(({ what }) => what);

describe('the checks of a trial', () => {
  test('find nothing in an undisturbed one', () => {
    expect(found({})).toEqual([]);
  });

  test('count a reply apart only if its worker was gone before it was acted on', () => {
    expect(found({}, [call(0, 'dead', 9), ...CALLS])).toEqual(['replies_in_flight']);
    expect(found({}, [call(0, 'a', 9), ...CALLS])).toEqual(['turns_sampled_twice']);
    expect(found({}, [...CALLS, call(3, 'b', 9, 1)])).toEqual(['turns_sampled_twice']);
  });

  test('excuse one call from a worker that wakes after a takeover, and no second', () => {
    const late = [call(10, 'frozen', 8), call(11, 'frozen', 9)];
    expect(found({}, [...CALLS, ...late], [{ worker: 'frozen', frozenAt: 0, wokeAt: 10 }])).toEqual([
      'calls_in_flight',
      'turns_sampled_twice',
    ]);
  });

  test('report a model call after the result', () => {
    expect(found({}, [...CALLS, call(60_000, 'a', 3, 1, 2)])).toEqual(['calls_after_result']);
  });

  test('see a repeated command in a trial that was cancelled before its verifier ran', () => {
    const twice = {
      ...CALLS[1],
      messages: [history(1)[0], { role: 'tool', content: '0:sample-1\n0:sample-1' }],
    };
    const cancelled = {
      hit: 'trial-cancel',
      result: { ...SCORED, status: 'aborted', reward: null, rewards: null },
      messages: undefined,
    };
    expect(found(cancelled, [CALLS[0], twice])).toEqual(['commands_run_twice', 'wrong_messages']);
  });

  test('excuse a failure only when the harness removed the sandbox, and never a zero', () => {
    const result = { ...SCORED, status: 'failed', reward: null, error: { kind: 'sandbox' } };
    expect(found({ result })).toEqual(['trials_lost']);
    expect(found({ result, hit: 'trial-remove-sandbox' })).toEqual(['lost_with_sandbox']);
    expect(found({ result: { ...SCORED, reward: 0 }, hit: 'trial-remove-sandbox' })).toEqual([
      'wrong_rewards',
    ]);
  });

  test.each([{ hit: 'trial-evict' }, { onKilledNode: true }])(
    'let %j fail a trial, but not score it',
    (fault) => {
      const result = { ...SCORED, status: 'failed', reward: null, error: { kind: 'sandbox' } };
      expect(found({ ...fault, result })).toEqual(['lost_with_sandbox']);
      expect(found({ ...fault, result: { ...result, error: { kind: 'host_lost' } } })).toEqual([
        'trials_lost',
      ]);
      expect(found({ ...fault, result: { ...result, reward: 0 } })).toEqual(['wrong_rewards']);
      expect(found({ ...fault, result: { ...SCORED, reward: 0 } })).toEqual(['wrong_rewards']);
    },
  );

  test('report a trial without a result, and one that outlived its cancel', () => {
    expect(found({ result: undefined })).toEqual(['trials_lost']);
    expect(found({ hit: 'trial-cancel', mustAbort: true })).toEqual(['cancels_ignored']);
  });
});

test.each(Object.keys(SHARES))(
  'on %s, a seed fixes the plan, and every plan has each kind in its share',
  (on) => {
    const plan = planFaults(7, 1000, sharesOf(on), 750);
    expect(planFaults(7, 1000, sharesOf(on), 750)).toEqual(plan);
    expect(planFaults(8, 1000, sharesOf(on), 750)).not.toEqual(plan);
    for (const [kind, share] of Object.entries(SHARES[on]))
      expect(plan.filter((fault) => fault.kind === kind)).toHaveLength(10 * share);
  },
);

test('kinds are chosen by their start, among those of the place', () => {
  expect(Object.keys(sharesOf('kubernetes', ['worker']))).toEqual(['worker-delete', 'worker-force-delete']);
  expect(() => sharesOf('docker', ['node'])).toThrow('"node" is not one of these kinds');
});
