import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { blame, type Canary, type VerifierRun } from '../../core/blame';

const run = (ended: VerifierRun['ended'], more: Partial<VerifierRun> = {}) => ({
  ended,
  allowedMs: 10_000,
  readings: [],
  host: [],
  ...more,
});
const txt = (reward?: number) => ({ file: 'reward.txt' as const, reward });
const json = (reward?: number) => ({ file: 'reward.json' as const, reward });
const reported = (tookMs = 1000, files = ['reward.txt']) =>
  ({ outcome: 'reported', on: 'it', files, tookMs }) as Canary;
const SILENT: Canary = { outcome: 'failed', on: 'it', why: 'no' };
const NO_ROOM: Canary = { outcome: 'no_room' };
const FULL = { host: ['the disk was full'] };

function ruling(runs, canary?: Canary, hasRoom = canary !== NO_ROOM) {
  const found = blame({ seen: 'verification', runs, canary, hasRoom, isReused: true });
  return found.status === 'ask'
    ? found.ask
    : found.status === 'failed'
      ? `null ${found.kind}`
      : (found.file ?? 'zero');
}

test.each([
  ['a reward needs nothing more', [run('exited', { readings: [txt(0)] })], undefined, 'reward.txt'],
  ['nor do two that agree', [run('exited', { readings: [json(1), txt(1)] })], undefined, 'reward.json'],
  ['two that disagree need a canary', [run('exited', { readings: [json(1), txt(0)] })], undefined, 'canary'],
  ['which names the file', [run('exited', { readings: [json(1), txt(0)] })], reported(), 'reward.txt'],
  [
    "or leaves Harbor's order",
    [run('exited', { readings: [json(1), txt(0)] })],
    reported(1, ['reward.json', 'reward.txt']),
    'reward.json',
  ],
  [
    'a forged file does not stand in for an unreadable one',
    [run('exited', { readings: [json(1), txt()] })],
    reported(),
    'verify_again',
  ],
  ['without room the lower counts', [run('exited', { readings: [json(1), txt(0)] })], NO_ROOM, 'reward.txt'],
  ['no reward needs a canary', [run('exited')], undefined, 'canary'],
  ['and another run', [run('exited')], reported(), 'verify_again'],
  ['which may report', [run('exited'), run('exited', { readings: [txt(1)] })], SILENT, 'reward.txt'],
  ['or is charged if the canary did', [run('exited'), run('exited')], reported(), 'zero'],
  ['and not otherwise', [run('exited'), run('exited')], SILENT, 'null verifier'],
  ['running out the clock is no dodge', [run('exited')], NO_ROOM, 'zero'],
  ['a time-out is not repeated after a quick canary', [run('timed_out')], reported(), 'zero'],
  ['but is after a slow one', [run('timed_out')], reported(6000), 'verify_again'],
  [
    'a verifier that the deadline stopped is charged beside a quick canary',
    [run('deadline')],
    reported(),
    'zero',
  ],
  ['and beside no other', [run('deadline')], reported(4000), 'null deadline'],
  [
    'a 0 on a sick host is no verdict',
    [run('exited', { readings: [txt(0)], ...FULL })],
    undefined,
    'verify_again',
  ],
  ['a 1 is', [run('exited', { readings: [txt(1)], ...FULL })], undefined, 'reward.txt'],
  ['a host that stays sick gives a null', Array(3).fill(run('exited', FULL)), undefined, 'null sandbox'],
  [
    'a sandbox that filled the disk past its own limit is charged',
    [run('broken', { ...FULL, ownLimit: 'storage' })],
    reported(),
    'zero',
  ],
  [
    'one that the host may have left broken is not',
    [run('broken', FULL), run('broken')],
    reported(),
    'null sandbox',
  ],
  ['nor one that the verifier itself breaks', [run('broken')], SILENT, 'null verifier'],
])('%s', (_title, runs, canary, expected) => {
  expect(ruling(runs, canary)).toBe(expected);
});

test.each([
  [true, 1, 'scored'],
  [true, 0, 'failed'],
  [false, 0, 'scored'],
])('after a disturbed run, with the same sandbox %s, a reward of %d is %s', (isReused, reward, status) => {
  const runs = [run('timed_out', FULL), run('exited', { readings: [txt(reward)] })];
  expect(blame({ seen: 'verification', runs, hasRoom: true, isReused })).toMatchObject({ status });
});

test('whatever the runs show, the questions end, and a well host with a quick canary never gives a null', () => {
  const anyRun = fc.record({
    ended: fc.constantFrom('exited', 'timed_out', 'deadline', 'broken'),
    allowedMs: fc.constant(10_000),
    readings: fc.constantFrom([], [txt(0)], [txt()], [json(1), txt(0)], [json(), txt(1)], [json(1), txt()]),
    host: fc.constantFrom([], [], FULL.host),
  });
  const three = fc.array(anyRun, { minLength: 3, maxLength: 3 });
  fc.assert(
    fc.property(three, fc.constantFrom(reported(), SILENT, NO_ROOM), (all, canary) => {
      let [count, known] = [1, undefined];
      let outcome;
      while (['canary', 'verify_again'].includes((outcome = ruling(all.slice(0, count), known)))) {
        if (outcome === 'canary') expect(known).toBeUndefined();
        if (outcome === 'canary') known = canary;
        else expect(++count).toBeLessThanOrEqual(3);
      }
      if (canary.outcome === 'reported' && all.every(({ host }) => host.length === 0))
        expect(outcome).not.toMatch(/^null/);
    }),
    { numRuns: 2000 },
  );
});

test.each([
  [{ hasActed: true, host: [] }, { status: 'scored' }],
  [
    { hasActed: true, ...FULL },
    { status: 'failed', kind: 'sandbox', evidence: expect.stringContaining('disk') },
  ],
  [{ hasActed: true, ...FULL, ownLimit: 'storage' }, { status: 'scored' }],
  [
    { hasActed: false, host: [] },
    { status: 'failed', kind: 'task' },
  ],
])('trouble in a sandbox with %j', (facts, expected) => {
  expect(blame({ seen: 'sandbox_trouble', ...facts })).toMatchObject(expected);
});
