import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describeDocker } from '../support/docker';
import { SUBMIT } from '../support/policy';
import { eventually } from '../support/processes';
import { CREDIT, FIX, prebuilt, Stage } from '../support/stage';

const decode = (payload) => JSON.parse(Buffer.from(payload.data).toString());

describeDocker('Temporal alone tells the story', () => {
  const key = `sk-${randomUUID()}`;
  const stage = new Stage();

  beforeAll(async () => {
    await stage.prepare();
    const flags = ['--policy-key', `${stage.policy.url}=POLICY_KEY`, '--log-level', 'debug'];
    const options = { flags, env: { POLICY_KEY: key } };
    await Promise.all([stage.startGateway(options), stage.startWorker(options)]);
  });
  afterAll(() => stage.close());

  const events = async (id: string) => (await stage.temporal.workflow.getHandle(id).fetchHistory()).events;

  /** Search is eventually consistent. */
  const finds = (query: string) =>
    eventually(`a match for ${query}`, async () => {
      const ids = [];
      for await (const { workflowId } of stage.temporal.workflow.list({ query })) ids.push(workflowId);
      return ids.length > 0 && ids;
    });

  test.concurrent('task, host, status and labels are searchable, and the running turn shows', async () => {
    const release = await stage.park('found', 'sampling', {
      request: { labels: { run: 'exp-7', arm: 'b' } },
    });
    const mine = `TrialflowTask = 'found' AND TrialflowHost = '${stage.hostId}'`;
    expect(await finds(`${mine} AND TrialflowStatus = 'running'`)).toEqual(['found']);
    expect(await finds("TrialflowLabels = 'run=exp-7' AND TrialflowLabels = 'arm=b'")).toEqual(['found']);
    const progress = await eventually('the turn to show', async () => {
      const [details] = (await stage.pendingActivity('found')).heartbeatDetails?.payloads ?? [];
      return details?.data.length && decode(details).turn === 2 && decode(details);
    });
    expect(progress).toMatchObject({ turn: 2, doing: 'sampling' });

    release();
    expect(await finds(`${mine} AND TrialflowStatus = 'scored'`)).toEqual(['found']);
  });

  test.concurrent('the samples of a task are found by their group', async () => {
    const dir = stage.addTask('sampled', prebuilt());
    const { stdout } = await stage.cli(['run', dir, '--agent', 'nop', '-k', '2', '--json']).exited;
    const results = stdout
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line));
    const found = await finds(`TrialflowGroup = '${results[0].group}'`);
    expect(found.sort()).toEqual(results.map(({ id }) => id).sort());
    expect(found).toHaveLength(2);
  });

  test.concurrent('each step has a summary', async () => {
    await stage.play('told', { request: { credit: { ...CREDIT, control: true } } });
    await stage.temporal.workflow.getHandle('told').result();
    const steps = (await events('told')).filter(
      (event) =>
        event.activityTaskScheduledEventAttributes ??
        event.markerRecordedEventAttributes?.markerName === 'core_local_activity',
    );
    expect(steps.map((event) => decode(event.userMetadata.summary))).toEqual([
      'Check the request',
      'Wait for a host with a free slot',
      'Create the sandbox',
      'Run the bash agent for up to 5400 s',
      'Export the patches',
      'Verify the work',
      'Control: verify the final patch in a new sandbox',
      'Verify without block 0',
      'Destroy the sandboxes',
      'Store the trajectory and release the slot',
      'Record the result: scored, reward 1',
    ]);
  });

  test.concurrent('200 turns stay under 150 history events, which hold none of their output', async () => {
    const script = [FIX, ...Array(198).fill('echo "$((6 * 7))-from-the-sandbox"'), SUBMIT];
    const result = await stage.play('long', { script, request: { agent: { max_turns: 200 } } });
    expect(result).toMatchObject({ stop_reason: 'submitted', turns: 200, reward: 1 });
    expect((await events('long')).length).toBeLessThan(150);
    expect(JSON.stringify(await stage.messages('long'))).toContain('42-from-the-sandbox');
    expect(await historyText('long')).not.toContain('from-the-sandbox');
  });

  /** The history with its payloads readable. */
  async function historyText(id: string) {
    const history = await stage.temporal.workflow.getHandle(id).fetchHistory();
    const History = history.constructor as unknown as { encode(history): { finish(): Uint8Array } };
    return Buffer.from(History.encode(history).finish()).toString('latin1');
  }

  test.concurrent(
    'no key is in a history, a log or the store, even when the endpoint quotes it',
    async () => {
      const quoting = (status: number) => ({ status, body: `bad key ${key}` });
      const result = await stage.play('secret', {
        script: ({ turn }) => (turn === 0 ? 'env' : quoting(stage.calls('secret').length === 2 ? 503 : 401)),
      });
      expect(stage.calls('secret')[0].headers.authorization).toBe(`Bearer ${key}`);
      expect(result.error.message).toContain('bad key [key]');

      const history = await historyText('secret');
      expect(history).toContain('bad key [key]');
      const stored = readdirSync(join(stage.trialsDir, 'secret'), { recursive: true, withFileTypes: true })
        .filter((entry) => entry.isFile())
        .map((entry) => readFileSync(join(entry.parentPath, entry.name), 'latin1'));
      const logs = stage.processes.map(({ output }) => output.stdout + output.stderr);
      expect([history, ...stored, ...logs].filter((text) => text.includes(key))).toEqual([]);
    },
  );
});
