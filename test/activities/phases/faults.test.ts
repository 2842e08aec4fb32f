import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { entriesOf } from '../../../core/trajectory';
import { NOTHING } from '../../support/deployment';
import { describeDocker } from '../../support/docker';
import { stall, SUBMIT } from '../../support/policy';
import { FIX, prebuilt, Stage, type Point, type TrialOptions } from '../../support/stage';

const verifier = (script: string) => ({ 'tests/test.sh': `#!/bin/bash\n${script}\n` });
const REWARD = '/logs/verifier/reward.txt';

describeDocker('faults', () => {
  const stage = new Stage({ flags: ['--pids-limit', '100'] });
  beforeAll(() => stage.start());
  afterAll(() => stage.close());

  async function play(id: string, options: TrialOptions) {
    const result = await stage.play(id, options);
    expect(await stage.leftovers(id)).toEqual(NOTHING);
    return result;
  }

  const commands = async (id: string) =>
    entriesOf((await stage.trajectory(id)).entries, 'command').map(({ data }) => data);

  describe('that are ours give no reward, or a retry of the phase alone', () => {
    test.concurrent.each<Point>(['sampling', 'command', 'verify'])(
      'a sandbox that is removed during %s fails the trial with no further model call',
      async (point) => {
        const id = `lost-${point}`;
        await stage.park(id, point);
        const asked = stage.turnsAsked(id);
        await stage.removeContainer(id);

        const result = await stage.result(id);
        expect(result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'sandbox' } });
        expect(result.error.message).toContain('The sandbox was lost');
        expect(stage.turnsAsked(id)).toEqual(asked);
        expect(await stage.leftovers(id)).toEqual(NOTHING);
      },
    );

    test.concurrent(
      "a fresh verifier's sandbox that is removed is replaced, with no model call",
      async () => {
        await stage.park('regraded', 'verify', { request: { verify: 'fresh' } });
        await stage.removeContainer('regraded');
        await stage.parkedInside('regraded');
        await stage.inside('regraded', 'touch /tmp/go');

        const { reward, retries } = await stage.result('regraded');
        expect(reward).toBe(1);
        expect(retries).toContainEqual(
          expect.objectContaining({ step: 'verifier', cause: expect.stringContaining('sandbox was lost') }),
        );
        expect(stage.turnsAsked('regraded')).toEqual([0, 1, 2, 3]);
        expect(await stage.leftovers('regraded')).toEqual(NOTHING);
      },
    );

    test.concurrent(
      'a fresh verifier that gives no reward, not even on the solution, is tried once more',
      async () => {
        const result = await play('hopeless', { files: verifier('exit 1'), request: { verify: 'fresh' } });
        expect(result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'verifier' } });
        expect(result.retries.filter(({ cause }) => cause.includes('gave no reward'))).toHaveLength(1);
        expect(result.error.message).toContain("none on the task's solution either");
        expect(stage.turnsAsked('hopeless')).toEqual([0, 1, 2, 3]);
      },
    );

    test.concurrent.each([
      ['cannot-start', { 'tests/test.sh': '#!/no/such/shell\n' }, 'neither reward.txt nor reward.json'],
      ['is-empty', verifier(`: >${REWARD}`), 'reward.txt is empty'],
      ['is-nan', verifier(`echo NaN >${REWARD}`), 'not a finite number'],
    ])('a verifier that %s is a failure and not a 0', async (id, files, why) => {
      expect(await play(id, { script: [FIX], files })).toMatchObject({
        status: 'failed',
        reward: null,
        rewards: null,
        error: { kind: 'verifier', message: expect.stringContaining(why) },
      });
    });

    test.concurrent(
      'a policy server that goes down after a turn fails the trial, with its retries listed',
      async () => {
        const result = await play('policy-down', {
          script: [FIX, { status: 503 }],
          request: { policy: { retry_sec: 1 } },
        });
        expect(result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'policy_server' } });
        const retries = result.retries.filter(({ step }) => step === 'policy');
        expect(retries[0]).toEqual({
          step: 'policy',
          attempt: 2,
          cause: expect.stringContaining('HTTP 503'),
        });
        expect(stage.turnsAsked('policy-down')).toEqual([0, 1, ...retries.map(() => 1)]);
      },
    );
  });

  describe("that are the policy's are scored", () => {
    test.concurrent('a wrong fix is a 0', async () => {
      const result = await play('wrong', { script: ['echo bye >hello.txt'] });
      expect(result).toMatchObject({ status: 'scored', stop_reason: 'submitted', reward: 0, error: null });
    });

    test.concurrent.each([
      ['command', () => 'sleep 600'],
      ['model', stall],
    ])('a right fix and then a stalled %s keep the reward and the turns', async (what, stalled) => {
      const result = await play(`stalled-${what}`, {
        script: ({ turn }) => (turn === 0 ? FIX : stalled()),
        request: { limits: { agent_timeout_sec: 8 } },
      });
      expect(result).toMatchObject({ status: 'scored', stop_reason: 'agent_timeout', reward: 1 });
      expect((await commands(result.id))[0].command).toBe(FIX);
    });

    test.concurrent('work that makes the tests loop is a 0, and the result says why', async () => {
      const result = await play('loops', {
        script: ["echo 'while sleep 1; do :; done' >code.sh"],
        files: prebuilt('[verifier]\ntimeout_sec = 2', verifier(`bash code.sh; echo 1 >${REWARD}`)),
      });
      expect(result).toMatchObject({ status: 'scored', reward: 0, verifier_timed_out: true });
    });

    test.concurrent(
      'stubborn children, held pipes and floods of output cost a turn each and no more',
      async () => {
        const result = await play('unruly', {
          script: [
            "echo started; (trap '' TERM; while echo x >>/tmp/grows; do sleep 0.1; done) & wait",
            'cp /tmp/grows /tmp/then; sleep 0.5; cmp /tmp/grows /tmp/then && echo stopped',
            'sleep 601 & setsid sleep 602 & cat; echo ok',
            "pgrep -cf '^sleep 60[12]'",
            "head -c 50000000 /dev/zero | tr '\\0' x",
            FIX,
          ],
          files: verifier(`yes 'a line of noise' | head -c 20000000; echo 1 >${REWARD}`),
          request: { agent: { command_timeout_sec: 10 } },
        });
        expect(result).toMatchObject({ status: 'scored', stop_reason: 'submitted', reward: 1 });
        const [stubborn, stopped, background, survivors, flood] = await commands('unruly');
        expect(stubborn).toMatchObject({ timed_out: true, output: expect.stringContaining('started') });
        expect(stopped.output).toBe('stopped\n');
        expect(background).toMatchObject({ timed_out: false, output: 'ok\n' });
        expect(survivors.output).toBe('2\n');
        expect(flood.output.length).toBeLessThan(11_000);
        expect(flood.output).toMatch(/49990000 bytes of output dropped/);
      },
    );
  });

  describe('a policy that wrecks its sandbox gets no second chance, and harms no other trial', () => {
    /** It would solve the task if it were started again. */
    async function wreck(id: string, toml: string, command: string) {
      const release = await stage.park(`beside-${id}`, 'command');
      const result = await play(id, {
        files: prebuilt(toml),
        script: ({ turn }) => (turn > 0 ? SUBMIT : stage.calls(id).length === 1 ? command : FIX),
        request: { agent: { command_timeout_sec: 60 } },
      });
      expect(result).toMatchObject({ status: 'scored', reward: 0, error: null });
      expect(stage.turnsAsked(id).filter((turn) => turn === 0)).toHaveLength(1);
      await release();
      expect(await stage.result(`beside-${id}`)).toMatchObject({ status: 'scored', reward: 1 });
      return result;
    }

    test.concurrent('by running out of memory, which is named', async () => {
      const result = await wreck('oom', 'memory_mb = 64', 'head -c 500m /dev/zero | tail');
      expect(result.usage.oom_kills > 0 || /out of memory/.test(result.stop_detail)).toBe(true);
    });

    test.concurrent('by a fork storm', async () => {
      // Children that sleep take every process that the sandbox may have, without taking the machine's processors.
      const storm = `python3 -c '
import os, time
for _ in range(20000):
    try:
        if os.fork() == 0: os.execvp("sleep", ["sleep", "120"])
    except OSError: time.sleep(0.005)
' >/dev/null 2>&1 & until read -r used </sys/fs/cgroup/pids.current || read -r used </sys/fs/cgroup/pids/pids.current; ((used >= 100)); do :; done`;
      expect(await wreck('forks', 'cpus = 1', storm)).toMatchObject({
        stop_reason: 'sandbox_broken',
        stop_detail: expect.stringContaining('fork storm'),
      });
    });

    test.concurrent('by killing the runner', async () => {
      expect(await wreck('killer', '', 'kill -9 -1')).toMatchObject({
        stop_reason: 'sandbox_broken',
        stop_detail: expect.stringContaining('runner'),
      });
    });

    test.concurrent('by writing past storage_mb', async () => {
      const command = 'head -c 30m /dev/zero >/tmp/big; sleep 600';
      expect(await wreck('writer', 'storage_mb = 10', command)).toMatchObject({
        stop_reason: 'sandbox_broken',
        stop_detail: expect.stringContaining('storage limit of 10 MB'),
      });
    });
  });
});
