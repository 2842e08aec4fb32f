/** Whole trials on the back ends that the other tests of this folder, which are Docker's, leave out. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { createProvider } from '../../../activities/sandbox/providers';
import { loadTask } from '../../../activities/task/task';
import { run } from '../sandbox/harness';
import { Deployment } from '../../support/deployment';
import { startPolicy } from '../../support/policy';
import { eventually } from '../../support/processes';
import { isInSet, whyMissing } from '../../support/sandboxes';
import { needsSandbox, skipping } from '../../support/skip';
import { CREDIT, FIX, prebuilt } from '../../support/stage';

const KINDS = ['bubblewrap', 'apptainer', 'swerex', 'kubernetes'].filter(isInSet);
const present = KINDS.filter((kind) => !whyMissing(kind));

const PARK =
  'echo once >>/tmp/ran; touch /tmp/parked; until [[ -e /tmp/go ]]; do sleep 0.2; done; cat /tmp/ran';

skipping(present.length > 0 ? undefined : `none of ${KINDS.join(', ')} is here`).describe('trials', () => {
  const { TRIALFLOW_IMAGES_DIR, TRIALFLOW_SWEREX_DIR } = process.env;
  const env = { TRIALFLOW_IMAGES_DIR, TRIALFLOW_SWEREX_DIR };
  const deployment = new Deployment({ sandbox: 'local', env, flags: ['--max-concurrent', '9'] });
  const host = { ...deployment.hosts[0], pidsLimit: 128, imagesDir: TRIALFLOW_IMAGES_DIR };
  const providers = Object.fromEntries(present.map((kind) => [kind, createProvider(kind, host)]));
  const inside = async (kind, trialId, script) =>
    run(await providers[kind].open({ trialId, role: 'main' }), script);
  let policy;
  let task;

  beforeAll(async () => {
    policy = await startPolicy([PARK, FIX]);
    task = loadTask(deployment.addTask('parks', prebuilt()));
    await deployment.startGateway();
  });

  // Each kind's worker takes three trials and an orphan, and is killed while their commands run.
  for (const kind of present)
    beforeAll(async () => {
      const orphan = {
        trialId: `${kind}-orphan`,
        role: 'main',
        task,
        env: {},
        expiresAt: Date.now() + 600_000,
      };
      await providers[kind].create(orphan, new AbortController().signal);
      const worker = await deployment.startWorker({ flags: ['--sandbox', kind] });
      const parked = ['resumed', 'cancelled', 'terminated'].map(async (fate) => {
        const [id, agent] = [`${kind}-${fate}`, { command_timeout_sec: 600 }];
        await deployment.submit(id, {
          task: 'parks',
          agent,
          policy: { ...policy.spec, model: id },
          credit: CREDIT,
        });
        await eventually(`${id} to start`, async () => {
          const { error, step } = await deployment.get(id);
          if (error) throw new Error(`${id} failed: ${error.message}`);
          return step === 'agent';
        });
        await inside(kind, id, 'until [[ -e /tmp/parked ]]; do sleep 0.1; done');
      });
      await Promise.all([...parked, worker.logged('Reaped a sandbox that had no slot')]);
      await worker.stop('SIGKILL');
    });

  beforeAll(async () => {
    await deployment.startWorker();
    for (const kind of present) {
      await deployment.cancel(`${kind}-cancelled`);
      await deployment.temporal.workflow.getHandle(`${kind}-terminated`).terminate();
      await inside(kind, `${kind}-resumed`, 'touch /tmp/go');
    }
  });

  afterAll(async () => {
    policy?.close();
    await deployment.close();
    for (const provider of Object.values(providers)) {
      await Promise.all((await provider.list()).map((ref) => provider.destroy(ref)));
      provider.close();
    }
  });

  for (const kind of KINDS) {
    needsSandbox(kind).describe(`on ${kind}`, () => {
      async function outcome(fate) {
        const id = `${kind}-${fate}`;
        const result = await deployment.result(id);
        expect([...(await providers[kind].list(id)), ...(await deployment.leftovers(id)).slots]).toEqual([]);
        return { ...result, calls: policy.calls.filter((call) => call.body.model === id) };
      }

      test('resume after SIGKILL with nothing done twice, and earn credit', async () => {
        const { calls, ...result } = await outcome('resumed');
        expect(result).toMatchObject({ reward: 1, credit: { status: 'ok', blocks: [{ delta: 1 }] } });
        expect(calls.map((call) => call.turn)).toEqual([0, 1, 2]);
        expect(calls[1].body.messages.at(-1).content.match(/once/g)).toEqual(['once']);
      });

      test.each(['cancelled', 'terminated'])('that are %s leave nothing', async (fate) => {
        expect(await outcome(fate)).toMatchObject({ status: 'aborted', calls: [{ turn: 0 }] });
      });

      test('that are unknown have their sandbox reaped', async () => {
        expect(await providers[kind].list(`${kind}-orphan`)).toEqual([]);
      });
    });
  }
});
