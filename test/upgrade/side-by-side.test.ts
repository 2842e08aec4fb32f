/** While a fleet is upgraded, the release and today's code share one Temporal and one store. */
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { execFile, spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expectExact } from '../activities/policy/exact';
import { Deployment, NOTHING, type TestHost } from '../support/deployment';
import { startPolicy, SUBMIT } from '../support/policy';
import { eventually, withoutOperatorSettings, type Cli } from '../support/processes';
import { skipping, skippingEvenInCi } from '../support/skip';
import { CREDIT } from '../support/stage';
import { HELLO } from '../support/trials';
import { BUILD_MS, buildRelease, noHistory, RELEASE, releasedPython } from './release';
import { npyValues, routingOf, startTokenPolicy } from './tokens';

const ORACLE = { agent: { name: 'oracle' } };
const noVenv =
  spawnSync('python3', ['-c', 'import ensurepip']).status === 0 ? undefined : 'python3 has no venv';

async function printedBy(program: string, script: string, ...args: string[]) {
  const options = { env: withoutOperatorSettings(), maxBuffer: 2 ** 26 };
  return JSON.parse((await promisify(execFile)(program, [join(__dirname, script), ...args], options)).stdout);
}

skippingEvenInCi(noHistory).describe('the release', () => {
  beforeAll(buildRelease, BUILD_MS);

  describe("reads what today's worker wrote", () => {
    let deployment: Deployment;
    let engine: Awaited<ReturnType<typeof startTokenPolicy>>;
    const OUTCOMES = {
      tokens: ['scored', 1, null],
      refused: ['failed', null, 'policy_server'],
      unsupported: ['failed', null, 'task'],
      cancelled: ['aborted', null, null],
    };
    const outcomesOf = (trials) =>
      Object.fromEntries(
        trials.map(({ id, status, reward, error }) => [id, [status, reward, error?.kind ?? null]]),
      );

    async function expectTokenTrial({ trajectory, patch, tokens }, routing: Buffer) {
      // A reader drops the keys that it does not know.
      expect(await deployment.trajectory('tokens')).toMatchObject(trajectory);
      expect(trajectory.entries.filter(({ type }) => type === 'command')).toHaveLength(2);
      expect(patch).toContain('+hello');
      expectExact({ tokens, calls: engine.calls });
      expect(routing).toEqual(routingOf(tokens.prompt_ids.length + tokens.response_ids.length));
    }

    beforeAll(async () => {
      engine = await startTokenPolicy([HELLO, SUBMIT]);
      const tasks = { unsupported: { 'task.toml': '[environment]\ngpus = 1\n' } };
      deployment = await new Deployment({ sandbox: 'local', flags: engine.flags, tasks }).start();
      const refusing = await startPolicy([{ status: 401 }]);
      await deployment.http('DELETE', '/v1/trials/cancelled');
      await Promise.all([
        deployment.run('tokens', { ...engine.request, credit: CREDIT }),
        deployment.run('refused', { policy: refusing.spec }).finally(refusing.close),
        deployment.run('unsupported', { ...ORACLE, task: 'unsupported' }),
        deployment.run('cancelled', ORACLE),
      ]);
    });
    afterAll(async () => {
      await deployment?.close();
      engine?.close();
    });

    test('with its TypeScript client, which reads the store itself', async () => {
      const { dataDir, trialsDir } = deployment;
      const read = await printedBy(
        process.execPath,
        'released-client.cjs',
        RELEASE,
        JSON.stringify({ dataDir, trialsDir }),
      );
      expect(read).toMatchObject({
        ran: { status: 'scored', reward: 1 },
        group: { status: 'scored', rewards: [1, 1], advantages: [0, 0] },
        result: { reward: 1, credit: { status: 'ok', blocks: [{ delta: 1 }] } },
      });
      expect(outcomesOf(read.listed)).toMatchObject(OUTCOMES);
      await expectTokenTrial(read, npyValues(Buffer.from(read.routedExperts, 'base64')));
    });

    skipping(noVenv).test(
      "with its Python client, through today's gateway",
      async () => {
        const read = await printedBy(await releasedPython(), 'released_client.py', deployment.url);
        expect(read).toMatchObject({
          reward: 1,
          group: [
            [1, 1],
            [1, 1],
          ],
          listed: OUTCOMES,
          credit: [1],
        });
        await expectTokenTrial(read, Buffer.from(read.routing, 'base64'));
      },
      BUILD_MS,
    );

    test('with its gateway, which also takes a repeated request for the same one', async () => {
      const old = await deployment.addGateway({ build: RELEASE });
      expect(outcomesOf((await old.http('GET', '/v1/trials')).body.trials)).toMatchObject(OUTCOMES);
      for (const [path, body] of deployment.submitted)
        expect([path, (await old.http('PUT', path, body)).status]).toEqual([path, 200]);
    });
  });

  describe("serves beside today's code, on a host of its own", () => {
    const current = new Deployment({ sandbox: 'local', flags: ['--max-concurrent', '1'] });
    let old: Deployment;
    let oldHost: TestHost;
    let oldWorker: Cli;
    let policy: Awaited<ReturnType<typeof startPolicy>>;
    /** First turns are answered once this settles. */
    let gate: Promise<void>;
    const asked = (model: string) => policy.calls.filter(({ body }) => body.model === model);
    const playing = (model: string) => ({ policy: { ...policy.spec, model } });
    const bothHosts = () => [current.hostId, oldHost.hostId].sort();

    /** Each host has one slot, so two trials that sample at once are on different ones. */
    async function fillBothHosts(model: string, submit: () => Promise<unknown>) {
      let open: () => void;
      gate = new Promise((resolve) => (open = resolve));
      await submit();
      await eventually('both hosts to sample', () => asked(model).length === 2).finally(open);
    }

    beforeAll(async () => {
      policy = await startPolicy(async ({ turn }) => (await gate, turn === 0 ? HELLO : SUBMIT));
      await current.startGateway();
      oldHost = current.addHost();
      [old, oldWorker] = await Promise.all([
        current.addGateway({ build: RELEASE }),
        current.startWorker({ build: RELEASE, host: oldHost }),
      ]);
    });
    afterAll(async () => {
      await current.close();
      policy?.close();
    });

    // Until today's worker starts, only the old one can have run a trial.
    test("its worker obeys a pause sent through today's gateway, among others sent at once", async () => {
      const pauses = ['a', 'paused', 'b'].map((run) => ({ labels: { run } }));
      await Promise.all(pauses.map((pause) => current.http('POST', '/v1/pause', pause)));
      await current.submit('paused', { ...playing('paused'), ...pauses[1] });
      await current.held('paused');
      expect(asked('paused')).toEqual([]);
      expect((await old.http('GET', '/v1/pause')).body.paused).toHaveLength(3);

      await current.http('POST', '/v1/resume', pauses[1]);
      expect(await current.result('paused')).toMatchObject({ reward: 1, host: oldHost.hostId });
      await old.http('POST', '/v1/resume');
      expect((await current.http('GET', '/v1/pause')).body.paused).toEqual([]);
    });

    test("its worker obeys a cancel that today's gateway took before the trial came", async () => {
      await current.http('DELETE', '/v1/trials/early');
      expect(await old.run('early', playing('early'))).toMatchObject({ status: 'aborted', host: null });
      expect(asked('early')).toEqual([]);
    });

    describe("and with today's worker", () => {
      beforeAll(() => current.startWorker());
      const gateways = (name: string) => (name === 'old' ? [old, current] : [current, old]);

      test.each(['old', 'new'])(
        'both hosts run trials from the %s gateway, and the other knows them',
        async (name) => {
          const [own, other] = gateways(name);
          const ids = [`${name}-1`, `${name}-2`];
          await fillBothHosts(name, async () => {
            for (const id of ids) {
              await own.submit(id, playing(name));
              const path = `/v1/trials/${id}`;
              expect((await other.http('PUT', path, own.submitted.get(path))).status).toBe(200);
            }
          });
          const results = await Promise.all(ids.map((id) => other.result(id)));
          expect(results).toMatchObject(ids.map((id) => ({ id, status: 'scored', reward: 1, turns: 2 })));
          expect(results.map(({ host }) => host).sort()).toEqual(bothHosts());
          expect(asked(name)).toHaveLength(4);
        },
      );

      test.each(['old', 'new'])('a group from the %s gateway has a member on each host', async (name) => {
        const [own, other] = gateways(name);
        const id = `${name}-group`;
        await fillBothHosts(id, () => own.submitGroup(id, { ...playing(id), n: 2 }));
        const group = await other.groupResult(id);
        expect(group).toMatchObject({ status: 'scored', trial_ids: [`${id}.0`, `${id}.1`], rewards: [1, 1] });
        const members = await Promise.all(group.trial_ids.map((member) => own.get(member)));
        expect(members.map(({ host }) => host).sort()).toEqual(bothHosts());
        expect(await current.leftovers()).toEqual(NOTHING);
      });

      test("its worker replays and finishes workflows that today's worker began", async () => {
        // Only today's worker runs, and it takes no trial, so the workflows get as far as the queue.
        await current.cli(['drain']).exited;
        await oldWorker.stop();
        await current.submitGroup('handed', { ...playing('handed'), n: 1 });
        await current.submit('alone', playing('handed'));
        for (const id of ['handed.0', 'alone'])
          await eventually(`${id} to queue`, async () => {
            const description = await current.temporal.workflow
              .getHandle(id)
              .describe()
              .catch(() => undefined);
            return description?.raw.pendingActivities[0]?.activityType.name === 'acquireSlot';
          });
        await current.worker.stop();

        await current.startWorker({ host: oldHost, build: RELEASE });
        expect(await current.result('alone')).toMatchObject({ reward: 1, host: oldHost.hostId });
        expect(await current.groupResult('handed')).toMatchObject({ status: 'scored', rewards: [1] });
      });
    });
  });
});
