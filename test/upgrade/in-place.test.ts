/** The release is killed with work at every stage, and today's code is started on what it left. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { expectExact } from '../activities/policy/exact';
import { calls, DONE } from '../activities/tools/support';
import { NOTHING } from '../support/deployment';
import { noDocker } from '../support/docker';
import { eventually } from '../support/processes';
import { skipping, skippingEvenInCi } from '../support/skip';
import { prebuilt, SCRIPT, Stage, VERIFIER } from '../support/stage';
import { tempDir, writeFiles } from '../support/tasks';
import { BUILD_MS, buildRelease, noHistory, RELEASE } from './release';
import { download, npyValues, routingOf, startTokenPolicy } from './tokens';

const PARKING = prebuilt('env = { PARK = "command" }');
const EVERY_TURN = [0, 1, 2, 3];
const labels = { run: 'paused' };

const { describe } = noHistory ? skippingEvenInCi(noHistory) : skipping(noDocker);

describe('after an upgrade in place', () => {
  let stage: Stage;
  let engine: Awaited<ReturnType<typeof startTokenPolicy>>;
  let datasets: string;
  let finished: { id: string }[];
  let interrupted: string;
  let before;
  /** The status that each request got when it was sent again, while its trial was still under way. */
  let repeated: Record<string, number>;

  /** The policy is asked for a model with the dataset's name. */
  function runDataset(name: string, build?: string) {
    const flags = ['--base-url', stage.policy.url, '--model', name, '--command-timeout', '600', '--json'];
    return stage.cli(['run', join(datasets, `${name}.jsonl`)], { flags, build });
  }

  async function resultsOf(run: ReturnType<typeof runDataset>) {
    const { code, stdout, stderr } = await run.exited;
    if (code !== 0) throw new Error(`The run exited with ${code}: ${stderr}`);
    const results = stdout
      .trimEnd()
      .split('\n')
      .map((line) => JSON.parse(line));
    return results.sort((a, b) => a.task.localeCompare(b.task));
  }

  async function repeatRequests() {
    const statuses = {};
    for (const [path, body] of stage.submitted) statuses[path] = (await stage.http('PUT', path, body)).status;
    return statuses;
  }

  /** The third command prints a line for each time that one of the first two ran. */
  async function expectUndisturbed(id: string) {
    expect(await stage.result(id)).toMatchObject({
      id,
      status: 'scored',
      stop_reason: 'submitted',
      reward: 1,
      turns: 4,
    });
    const told = (await stage.messages(id))
      .filter(({ role }) => role !== 'assistant')
      .map(({ content }) => content);
    expect(told.join('\n').match(/^(first|second|before|after)$/gm)).toEqual([
      'before',
      'after',
      'first',
      'second',
    ]);
  }

  /** Returns the trials that are parked in their sandboxes. With the paused one, they fill the host. */
  async function startOnRelease() {
    const build = RELEASE;
    await Promise.all([stage.startGateway({ build }), stage.startWorker({ build })]);
    stage.addTask('easy', { ...prebuilt(), 'tests/test.sh': VERIFIER });
    stage.addTask('parking', { ...PARKING, 'tests/test.sh': VERIFIER });
    [before, finished] = await Promise.all([stage.play('before'), resultsOf(runDataset('finished', build))]);

    const run = runDataset('interrupted', build);
    await eventually("the dataset's first result", () => run.output.stdout.includes('\n'));
    interrupted = await eventually("the dataset's other trial", async () => {
      const { trials } = (await stage.http('GET', '/v1/trials?status=running')).body;
      return trials.find(({ task }) => task === 'parking')?.id;
    });

    await stage.http('POST', '/v1/pause', { labels });
    await stage.begin('paused', { request: { labels } });
    await stage.http('DELETE', '/v1/trials/cancelled');
    await stage.begin('tool', {
      script: [...SCRIPT.slice(0, -1).map((command) => calls(['bash', { command }])), DONE],
      files: PARKING,
      request: { agent: { name: 'tool', command_timeout_sec: 600 }, tool_selection: ['bash'] },
    });
    await stage.submit('tokens', { task: 'parking', ...engine.request });
    await stage.submitGroup('group', {
      task: 'parking',
      n: 2,
      agent: { command_timeout_sec: 600 },
      policy: { ...stage.policy.spec, model: 'group' },
    });
    for (const point of ['command', 'verify', 'counterfactual'] as const) await stage.park(point, point);
    const parked = [
      'command',
      'verify',
      'counterfactual',
      'tool',
      'tokens',
      'group.0',
      'group.1',
      interrupted,
    ];
    for (const id of parked) await stage.parkedInside(id);
    await stage.held('paused');
    await stage.begin('queued');
    expect(await stage.get('queued')).toMatchObject({ status: 'queued' });
    return parked;
  }

  beforeAll(async () => {
    await buildRelease();
    engine = await startTokenPolicy(SCRIPT);
    datasets = writeFiles(tempDir(), {
      'finished.jsonl': '{"task": "easy"}\n',
      'interrupted.jsonl': '{"task": "easy"}\n{"task": "parking"}\n',
    });
    stage = new Stage({ flags: [...engine.flags, '--max-concurrent', '9'] });
    await stage.prepare();
    const parked = await startOnRelease();
    await Promise.all(stage.processes.map((started) => started.stop('SIGKILL')));

    await Promise.all([stage.startGateway(), stage.startWorker()]);
    repeated = await repeatRequests();
    for (const id of parked) await stage.takenOver(id);
    // The dataset's trial stays parked, for its command to join.
    for (const id of parked) if (id !== interrupted) await stage.inside(id, 'touch /tmp/go');
  }, BUILD_MS);
  afterAll(async () => {
    await stage?.close();
    engine?.close();
  });

  test.each(['command', 'verify', 'counterfactual', 'tool', 'queued'])(
    'the trial "%s" is scored, with no command or turn repeated',
    async (id) => {
      await expectUndisturbed(id);
      expect(stage.turnsAsked(id)).toEqual(EVERY_TURN);
    },
  );

  test('credit that was being worked out is given', async () => {
    expect((await stage.result('counterfactual')).credit).toMatchObject({
      status: 'ok',
      blocks: [{ delta: 1 }],
    });
  });

  test('tokens and routed experts are whole across the two versions', async () => {
    await expectUndisturbed('tokens');
    const { body: tokens } = await stage.http('GET', '/v1/trials/tokens/tokens');
    expect(engine.calls).toHaveLength(SCRIPT.length);
    expectExact({ tokens, calls: engine.calls });
    expect(npyValues(await download(stage.url + tokens.routed_experts.url))).toEqual(
      routingOf(tokens.prompt_ids.length + tokens.response_ids.length),
    );
  });

  test('a group finishes with the members that it had', async () => {
    const group = await stage.groupResult('group');
    expect(group).toMatchObject({ status: 'scored', trial_ids: ['group.0', 'group.1'], rewards: [1, 1] });
    for (const id of group.trial_ids) await expectUndisturbed(id);
    expect(stage.turnsAsked('group').sort()).toEqual(EVERY_TURN.flatMap((turn) => [turn, turn]));
  });

  test('a pause holds until it is ended', async () => {
    await stage.takenOver('paused');
    await stage.play('unpaused');
    expect((await stage.http('GET', '/v1/pause')).body.paused).toEqual([labels]);
    expect(stage.turnsAsked('paused')).toEqual([]);

    await stage.http('POST', '/v1/resume', { labels });
    await expectUndisturbed('paused');
    expect(stage.turnsAsked('paused')).toEqual(EVERY_TURN);
  });

  test('a cancel that came before its trial still stops it', async () => {
    expect(await stage.play('cancelled')).toMatchObject({ status: 'aborted', host: null });
    expect(stage.turnsAsked('cancelled')).toEqual([]);
  });

  test('a request that is sent again is the same trial, while it runs and once it has finished', async () => {
    expect(Object.keys(repeated)).toEqual(expect.arrayContaining(['/v1/trials/before', '/v1/groups/group']));
    for (const statuses of [repeated, await repeatRequests()])
      expect(Object.entries(statuses).filter(([, status]) => status !== 200)).toEqual([]);
    expect(await stage.get('before')).toMatchObject(before);
    expect(stage.turnsAsked('before')).toEqual(EVERY_TURN);
    expect(
      (await stage.http('PUT', '/v1/trials/before', { task: 'easy', agent: { name: 'nop' } })).status,
    ).toBe(409);
  });

  test('a finished dataset is not run again', async () => {
    expect(finished).toMatchObject([{ reward: 1 }]);
    expect(await resultsOf(runDataset('finished'))).toMatchObject(finished);
    expect(stage.turnsAsked('finished')).toEqual(EVERY_TURN);
  });

  test('an interrupted dataset keeps its scored trial, and joins the other', async () => {
    const run = runDataset('interrupted');
    await eventually('the run to go on', () => run.output.stderr.includes('1 of 2 trials are scored'));
    await stage.inside(interrupted, 'touch /tmp/go');

    expect(await resultsOf(run)).toMatchObject([{ task: 'easy', reward: 1 }, { id: interrupted }]);
    await expectUndisturbed(interrupted);
    expect(stage.turnsAsked('interrupted').sort()).toEqual(EVERY_TURN.flatMap((turn) => [turn, turn]));
  });

  test('no sandbox or slot is left', async () => {
    await stage.cleared();
    expect(await stage.leftovers()).toEqual(NOTHING);
  });
});
