/** The paths through the workflows. To add one, add it here and run `npx tsx test/workflows/replay/record.ts NAME`. */
import { setTimeout as sleep } from 'node:timers/promises';
import { CALLER_WORKFLOW, DEFAULT_TASK_QUEUE, groupQueue, STILL_WAITING } from '../../../core/names';
import { NEWS_MS } from '../../../store/live';
import { CREDIT, FIX, prebuilt, type Point, type Stage } from '../../support/stage';
import { stall, startPolicy, SUBMIT, type Answer } from '../../support/policy';
import { eventually } from '../../support/processes';

export interface Scenario {
  /** Gives it a deployment of its own, with these flags, whose processes it may kill. */
  flags?: string[];
  /** Runs the workflow `id` to its end, and returns the result. */
  play(stage: Stage, id: string): Promise<object>;
  /** What the result must hold, so that a recording is of the path that its name says. */
  expected: object;
}

const ABORTED = { status: 'aborted' };
const failed = (kind: string) => ({ status: 'failed', error: { kind } });

const cancelAt = (point: Point): Scenario => ({
  async play(stage, id) {
    const release = await stage.park(id, point);
    await stage.cancel(id);
    // Cleanup waits for what the engine has been asked.
    if (point === 'create' || point === 'cleanup') {
      await eventually('cleanup to begin', async () => (await stage.get(id)).step === 'cleanup');
      release();
    }
    return stage.result(id);
  },
  expected: point === 'cleanup' ? { status: 'scored' } : ABORTED,
});

/** `answer` is the policy. It knows a member by its seed, and may cancel the group. */
const groupOf = (
  fields: object,
  answer: (member: number, cancel: () => Promise<unknown>) => Answer | Promise<Answer>,
  expected: object,
): Scenario => ({
  async play(stage, id) {
    const path = `/v1/groups/${id}`;
    const policy = await startPolicy(({ body }) =>
      answer(body.seed as number, () => stage.http('DELETE', path)),
    );
    stage.addTask(id, prebuilt());
    await stage.http('PUT', path, { task: id, policy: { ...policy.spec, sampling: { seed: 0 } }, ...fields });
    const { body } = await stage.http('GET', `${path}?wait=120`);
    policy.close();
    return body;
  },
  expected,
});

export const SCENARIOS: Record<string, Scenario> = {
  scored: { play: (stage, id) => stage.play(id), expected: { reward: 1 } },
  'scored-fresh': {
    play: (stage, id) => stage.play(id, { request: { verify: 'fresh' } }),
    expected: { reward: 1 },
  },
  steps: {
    play: (stage, id) =>
      stage.play(id, {
        script: [FIX, SUBMIT, 'rm /tmp/verified'],
        files: prebuilt('[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n[[steps]]\nname = "c"', {
          ...Object.fromEntries(['a', 'b', 'c'].map((name) => [`steps/${name}/instruction.md`, name])),
          'steps/c/workdir/setup.sh': 'false',
        }),
      }),
    expected: { reward: 1, turns: 4 },
  },
  credit: {
    play: (stage, id) => stage.play(id, { request: { credit: { ...CREDIT, control: true } } }),
    expected: { credit: { status: 'ok' } },
  },
  'agent-timeout': {
    play: (stage, id) =>
      stage.play(id, { script: [FIX, 'sleep 600'], request: { limits: { agent_timeout_sec: 5 } } }),
    expected: { stop_reason: 'agent_timeout', reward: 1 },
  },
  deadline: {
    play: (stage, id) =>
      stage.play(id, { script: [FIX, 'sleep 600'], request: { limits: { client_timeout_sec: 60 } } }),
    expected: { ...failed('deadline'), rewards: { reward: 1 } },
  },
  'sandbox-broken': {
    play: (stage, id) =>
      stage.play(id, {
        files: prebuilt('storage_mb = 1'),
        script: ['head -c 5m /dev/zero >/tmp/big; sleep 600'],
      }),
    expected: { stop_reason: 'sandbox_broken', reward: 0 },
  },
  'sandbox-lost': {
    async play(stage, id) {
      await stage.park(id, 'command');
      await stage.removeContainer(id);
      return stage.result(id);
    },
    expected: failed('sandbox'),
  },
  'cancel-early': {
    async play(stage, id) {
      await stage.http('DELETE', `/v1/trials/${id}`);
      return stage.play(id);
    },
    expected: ABORTED,
  },
  'cancel-queued': {
    flags: ['--max-concurrent', '1'],
    async play(stage, id) {
      await stage.park('holder', 'command');
      await stage.begin(id);
      await eventually(
        'it to queue',
        async () => (await stage.pendingActivity(id))?.activityType.name === 'acquireSlot',
      );
      await stage.cancel(id);
      return stage.result(id);
    },
    expected: { ...ABORTED, host: null },
  },
  'cancel-create': cancelAt('create'),
  'cancel-agent': cancelAt('command'),
  'cancel-snapshot': cancelAt('snapshot'),
  'cancel-verify': cancelAt('verify'),
  'cancel-counterfactual': cancelAt('counterfactual'),
  'cancel-cleanup': cancelAt('cleanup'),
  retry: {
    flags: [],
    async play(stage, id) {
      const release = await stage.park(id, 'command');
      await stage.worker.stop('SIGKILL');
      await release();
      await stage.startWorker();
      return stage.result(id);
    },
    expected: { reward: 1, retries: [{ step: 'agent' }] },
  },
  'store-down': {
    async play(stage, id) {
      const mend = await stage.blockResult(id);
      mend();
      return stage.result(id);
    },
    expected: { reward: 1 },
  },
  'host-lost': {
    flags: ['--host-grace', '8'],
    async play(stage, id) {
      await stage.park(id, 'command');
      await stage.worker.stop('SIGKILL');
      await stage.startWorker({ host: stage.addHost() });
      return stage.result(id);
    },
    expected: failed('host_lost'),
  },
  moved: {
    flags: ['--host-grace', '8'],
    async play(stage, id) {
      const release = await stage.park(id, 'sampling', { request: { checkpoints: {} } });
      await stage.worker.stop('SIGKILL');
      release();
      await stage.startWorker({ host: stage.addHost() });
      return stage.result(id);
    },
    expected: { reward: 1, moves: [{ cause: 'host_lost' }] },
  },
  fork: {
    async play(stage, id) {
      await stage.play('parent', { request: { checkpoints: {} } });
      return stage.run(id, { task: 'parent', fork_of: { trial: 'parent', turn: 2 } });
    },
    expected: { reward: 1, fork_of: { turn: 2 } },
  },
  group: {
    async play(stage, id) {
      stage.addTask(id, prebuilt());
      await stage.http('PUT', `/v1/groups/${id}`, { task: id, agent: { name: 'oracle' }, n: 2 });
      return (await stage.http('GET', `/v1/groups/${id}?wait=120`)).body;
    },
    expected: { rewards: [1, 1] },
  },
  'group-refill': groupOf({ n: 2 }, (member) => (member === 0 ? { status: 401 } : SUBMIT), {
    trial_ids: ['group-refill.1', 'group-refill.2'],
  }),
  'group-oversample': groupOf({ n: 1, oversample: 1 }, (member) => (member === 0 ? stall() : SUBMIT), {
    trial_ids: ['group-oversample.1'],
  }),
  'group-cancel': groupOf({ n: 2 }, (_member, cancel) => cancel().then(stall), ABORTED),
  'group-waited': {
    flags: [],
    async play(stage, id) {
      stage.addTask(id, prebuilt());
      const request = { task: id, agent: { name: 'nop' } };
      await stage.submitGroup('ahead', { ...request, n: 8 });
      await stage.submitGroup(id, { ...request, n: 1 });
      const group = await stage.groupResult(id);
      const history = JSON.stringify(await stage.temporal.workflow.getHandle(id).fetchHistory());
      return { ...group, waited: history.includes(groupQueue(DEFAULT_TASK_QUEUE)) };
    },
    expected: { rewards: [0], waited: true },
  },
  // The hosts share an engine, but a platform is part of an image's name.
  referred: {
    flags: ['--max-concurrent', '1'],
    async play(stage, id) {
      const request = { agent: { name: 'oracle' } };
      await stage.run('warm', request);
      await stage.worker.stop();
      await stage.startWorker({ host: stage.addHost(), env: { DOCKER_DEFAULT_PLATFORM: 'linux/amd64' } });
      // The host that has polled for longer gets the trial.
      await stage.startWorker();
      await sleep(NEWS_MS);
      const result = await stage.run(id, request);
      return {
        ...result,
        isWarm: result.host === stage.hostId,
        wasReferred: (await stage.historyText(id)).includes('isReferred'),
      };
    },
    expected: { reward: 1, isWarm: true, wasReferred: true },
  },
  caller: {
    async play(stage, id) {
      await stage.temporal.workflow.signalWithStart(CALLER_WORKFLOW, {
        workflowId: id,
        taskQueue: DEFAULT_TASK_QUEUE,
        args: [1000],
        signal: STILL_WAITING,
      });
      return {};
    },
    expected: {},
  },
};
