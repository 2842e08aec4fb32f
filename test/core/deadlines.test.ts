import { describe, expect, test } from '@jest/globals';
import fc from 'fast-check';
import { checkTimeouts, deadlines, MAX_SECONDS, phaseTimeoutMs } from '../../core/deadlines';
import { InputError } from '../../core/errors';

const SUBMITTED = 1_700_000_000_000;
const SWE_BENCH = { build_sec: 1800, agent_sec: 3000, verifier_sec: 3000 };

// Short limits meet the reserves' floors, and long ones their ceilings.
const seconds = fc.oneof(
  fc.integer({ min: 1, max: 600 }).map((tenths) => tenths / 10),
  fc.integer({ min: 1, max: 10_000 }),
  fc.integer({ min: 1, max: MAX_SECONDS }),
);
const maybeSeconds = fc.option(seconds, { nil: undefined });
const share = fc.oneof(fc.constantFrom(0, 1), fc.double({ min: 0, max: 1, noNaN: true }));
const task = fc.record({ build_sec: seconds, agent_sec: maybeSeconds, verifier_sec: seconds });
const settings = (backstop_sec, client_timeout_sec) =>
  fc.record({
    request: fc.record({ agent_timeout_sec: maybeSeconds, client_timeout_sec }),
    server: fc.record({ agent_timeout_sec: maybeSeconds, backstop_sec, host_grace_sec: seconds }),
  });

const accepted = settings(seconds, maybeSeconds).filter(({ request, server }) => {
  try {
    checkTimeouts(request, server);
    return true;
  } catch (error) {
    if (error instanceof InputError) return false;
    throw error;
  }
});

const limitsOf = (setting, admittedAt, task, verifications = 1) =>
  deadlines({ ...setting, submitted_at: SUBMITTED, admitted: { at: admittedAt, task, verifications } });

const holds = (...args) => fc.assert((fc.property as (...args) => never)(...args), { numRuns: 2000 });

describe('for every accepted setting', () => {
  test('queue, steps and cleanup end before the backstop, however much of its time each takes', () => {
    const steps = fc.array(share, { maxLength: 12 });
    holds(
      accepted,
      task,
      fc.tuple(share, steps, share, share),
      (setting, task, [queue, work, destroy, release]) => {
        let now = SUBMITTED;
        const spend = (limits, budget, used) =>
          (now += used * Math.max(0, phaseTimeoutMs(limits, budget, now)));
        spend(deadlines({ ...setting, submitted_at: SUBMITTED }), 'queue', queue);
        const limits = limitsOf(setting, now, task);
        for (const used of work) spend(limits, 'work', used);
        spend(limits, 'destroy', destroy);
        spend(limits, 'release', release);
        const backstopSec = setting.request.client_timeout_sec ?? setting.server.backstop_sec;
        // What remains is for recording the result.
        expect(now).toBeLessThanOrEqual(SUBMITTED + 1000 * backstopSec - 999);
      },
    );
  });

  test('an agent timeout that was asked for fits, with time left to verify', () => {
    holds(accepted, task, (setting, task) => {
      const asked = [setting.request, setting.server].flatMap((side) => side.agent_timeout_sec ?? []);
      fc.pre(asked.length > 0);
      const { agent_ms, agent_cutoff_at, deadline_at } = limitsOf(setting, SUBMITTED, task);
      expect(agent_ms).toBe(1000 * Math.min(...asked));
      expect(SUBMITTED + agent_ms).toBeLessThanOrEqual(agent_cutoff_at);
      expect(agent_cutoff_at).toBeLessThan(deadline_at);
    });
  });

  test('cleanup has time whenever it starts', () => {
    holds(accepted, task, seconds, (setting, task, elapsed) => {
      const limits = limitsOf(setting, SUBMITTED, task);
      for (const budget of ['destroy', 'release'] as const)
        expect(phaseTimeoutMs(limits, budget, SUBMITTED + 1000 * elapsed)).toBeGreaterThan(0);
    });
  });
});

test('a batch queues without limit, and then every step may take its worst case', () => {
  const batch = settings(fc.constant(null), fc.constant(undefined));
  holds(batch, task, seconds, fc.integer({ min: 1, max: 10 }), (setting, task, queued, verifications) => {
    checkTimeouts(setting.request, setting.server);
    expect(phaseTimeoutMs(deadlines({ ...setting, submitted_at: SUBMITTED }), 'queue', SUBMITTED)).toBe(
      Infinity,
    );
    const admittedAt = SUBMITTED + 1000 * queued;
    const limits = limitsOf(setting, admittedAt, task, verifications);
    const agentEndsAt = admittedAt + 1000 * task.build_sec + limits.agent_ms;
    expect(limits.agent_cutoff_at).toBeGreaterThan(agentEndsAt);
    expect(limits.deadline_at).toBeGreaterThan(
      agentEndsAt + 1000 * verifications * (task.build_sec + task.verifier_sec),
    );
  });
});

describe('the usual settings', () => {
  const server = { agent_timeout_sec: 5400, backstop_sec: 7200, host_grace_sec: 300 };

  test('give a SWE-bench task its whole 5400 s, even after 20 minutes of set-up', () => {
    checkTimeouts({}, server);
    const limits = limitsOf({ request: {}, server }, SUBMITTED, SWE_BENCH);
    expect(limits.agent_ms).toBe(5_400_000);
    expect(limits.agent_cutoff_at).toBeGreaterThan(SUBMITTED + 1_200_000 + 5_400_000);
  });

  test('are refused with a backstop of 3600 s, naming both values', () => {
    expect(() => checkTimeouts({}, { ...server, backstop_sec: 3600 })).toThrow(
      /AGENT_TRIAL_TIMEOUT \(3600 s\).*--agent-timeout \(5400 s\).*Raise/,
    );
  });

  test.each([
    [60, 5400, 3000, 60],
    [6000, 5400, 3000, 5400],
    [undefined, 5400, 3000, 5400],
    [undefined, undefined, 3000, 3000],
    [undefined, undefined, undefined, 5400],
  ])('request %s, flag %s and task %s give the agent %d s', (asked, flag, agent_sec, expected) => {
    const setting = { request: { agent_timeout_sec: asked }, server: { ...server, agent_timeout_sec: flag } };
    expect(limitsOf(setting, SUBMITTED, { ...SWE_BENCH, agent_sec }).agent_ms).toBe(1000 * expected);
  });
});
