import { describe, expect, test } from '@jest/globals';
import { checkTrial } from '../../bench/chaos/check';
import { checkMoves } from '../../bench/chaos/moves/check';
import { figuresOf } from '../../bench/chaos/moves/figures';
import { planFaults, SHARES, sharesOf } from '../../bench/chaos/plan';
import { logprobAt } from '../activities/policy/mocks/engine';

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

describe('the checks of a trial that may move', () => {
  const SAMPLES = [10, 11, 12, 13, 14, 15, 16, 17, 18, 19];
  /** A reply is two ids, and an observation one. */
  const idsOf = (samples) => [0, ...samples.flatMap((sample) => [sample, sample, 0])];
  const draw = (at, worker, sample, turn) => ({
    ...call(at, worker, sample, ...SAMPLES.slice(0, turn)),
    prompt: idsOf(SAMPLES.slice(0, turn)),
    sampled: [sample, sample],
    isRight: true,
  });
  const DRAWS = SAMPLES.map((sample, turn) => draw(100 * turn, turn < 4 ? 'a' : 'b', sample, turn));
  const response_ids = idsOf(SAMPLES).slice(1, -1);
  const tokens = {
    prompt_ids: [0],
    response_ids,
    response_mask: response_ids.map((id) => Number(id > 0)),
    response_logprobs: response_ids.map((id, at) => (id > 0 ? logprobAt(1 + at) : 0)),
    turn_spans: SAMPLES.map((_, turn) => [3 * turn, 3 * turn + 2]),
    weight_spans: SAMPLES.map((sample, turn) => ({
      start: 3 * turn,
      end: 3 * turn + 2,
      version: `${sample}`,
    })),
  };
  const result = { ...SCORED, rewards: { repeats: 0, sum: 145 }, moves: [{ cause: 'host_lost' }] };
  const MOVED = { id: 't', variant: 'plain', result, tokens, messages: history(...SAMPLES) };
  const HIT = { trial: 't', kind: 'host-freeze', at: 360, storedTurn: 4 };
  const REDRAWN = DRAWS.toSpliced(4, 0, draw(350, 'a', 99, 4));

  const course = ({ trial = {}, draws = REDRAWN, hits = [HIT] }) => ({
    trial: { ...MOVED, ...trial },
    draws,
    hits,
  });
  const judged = (changes) => checkMoves(course(changes), MOVED).map(({ what }) => what);
  const failed = (message, variant = 'plain') => ({
    variant,
    tokens: undefined,
    result: { ...result, status: 'failed', reward: null, error: { message } },
  });

  test('allow a turn to be drawn again once for each fault, and not from before a stored checkpoint', () => {
    expect(judged({})).toEqual([]);
    expect(judged({ hits: [] })).toEqual(['turns_sampled_twice']);
    expect(judged({ hits: [{ ...HIT, storedTurn: 5 }] })).toEqual(['wrong_checkpoints']);
  });

  test('report a call once a verifier has begun', () => {
    const draws = DRAWS.toSpliced(9, 0, draw(850, 'b', 99, 9));
    expect(judged({ draws, hits: [{ ...HIT, at: 860 }] })).toEqual([]);
    expect(judged({ draws, hits: [{ ...HIT, at: 860, wasVerifying: true }] })).toEqual(['second_tries']);
  });

  test.each([
    { response_ids: response_ids.with(12, 99).with(13, 99) },
    { response_ids: [...response_ids, 0] },
    { response_mask: tokens.response_mask.with(0, 0) },
    { response_logprobs: tokens.response_logprobs.with(0, -1) },
    { weight_spans: tokens.weight_spans.with(4, { start: 12, end: 14, version: '99' }) },
  ])("report tokens that are not the last draws', case %#", (change) => {
    expect(judged({ trial: { tokens: { ...tokens, ...change } } })).toEqual(['wrong_tokens']);
  });

  test('take the reward from the kept draws, whose files the verifier must have seen', () => {
    const draws = REDRAWN.map((each) => ({ ...each, isRight: each.turn !== 7 }));
    expect(judged({ draws })).toEqual(['wrong_rewards']);
    expect(judged({ draws, trial: { result: { ...result, reward: 0 } } })).toEqual([]);
    expect(judged({ trial: { result: { ...result, rewards: { sum: 230 } } } })).toEqual(['wrong_rewards']);
  });

  test("report a ledger with a dropped turn's line, and a checkpoint called exact while a process ran", () => {
    const messages = [...history(10, 11).slice(0, -1), history(10, 99).at(-1)];
    expect(judged({ draws: REDRAWN.with(2, { ...DRAWS[2], messages }) })).toEqual(['wrong_messages']);
    const trial = (exact) => ({ variant: 'brief-process', result: { ...result, checkpoints: { exact } } });
    expect(judged({ trial: trial([2, 6]) })).toEqual([]);
    expect(judged({ trial: trial([2, 3]) })).toEqual(['wrong_checkpoints']);
  });

  test('excuse one call from a host that wakes after the trial has left, and no second', () => {
    const hits = [{ ...HIT, woke: { worker: 'a', at: 510 } }];
    const draws = REDRAWN.toSpliced(7, 0, draw(520, 'a', 97, 4), draw(530, 'a', 98, 5));
    expect(judged({ hits, draws })).toEqual(['calls_in_flight', 'unfenced_calls']);
  });

  test("excuse a null only for a reason that the harness's record bears out", () => {
    const inexact = "its agent's end has no exact checkpoint";
    expect(judged({ trial: failed(inexact, 'lasting-process') })).toEqual(['lost_inexact']);
    expect(judged({ trial: failed(inexact, 'fresh-process') })).toEqual(['trials_lost']);
    expect(judged({ trial: failed('max_moves', 'tight'), hits: [HIT, HIT] })).toEqual(['lost_to_max_moves']);
    expect(
      judged({ trial: failed('max_moves', 'tight'), hits: [HIT, { ...HIT, kind: 'drain-move' }] }),
    ).toEqual(['trials_lost']);
    expect(judged({ trial: failed('max_dropped_turns', 'tight') })).toEqual(['lost_to_max_dropped_turns']);
    expect(judged({ trial: failed('max_dropped_turns') })).toEqual(['trials_lost']);
    expect(judged({ trial: failed('The host was lost.') })).toEqual(['trials_lost']);
  });

  test('count the tokens that were kept, with checkpoints and without', () => {
    const calm = course({ trial: { result: { ...result, moves: [] } }, draws: DRAWS, hits: [] });
    // With them, 40 of 42. Without, the moved trial would have ended after 10, and 20 of 30 remain.
    expect(figuresOf([calm, course({})])).toMatchObject({
      'Lost hosts that held a trial': 1,
      'Tokens kept (%)': 95.2,
      'Tokens that would have been kept without checkpoints (%)': 66.7,
    });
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
