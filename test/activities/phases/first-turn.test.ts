import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { BASE_IMAGE } from '../../support/base-image';
import { NOTHING } from '../../support/deployment';
import { describeDocker } from '../../support/docker';
import { stall, SUBMIT, toolCall, type Answer } from '../../support/policy';
import { eventually } from '../../support/processes';
import { FIX, SCRIPT, Stage, type TrialOptions } from '../../support/stage';

describeDocker('the first turn', () => {
  const stage = new Stage();
  beforeAll(() => stage.start());
  afterAll(() => stage.close());

  /** Returns once the policy has been asked, while the engine has yet to hear of the sandbox. */
  async function askedEarly(id: string, options?: TrialOptions) {
    const release = await stage.park(id, 'create', options);
    await eventually(`the first call of ${id}`, () => stage.calls(id).length > 0);
    expect(await stage.containers(id)).toEqual([]);
    return release;
  }

  test.concurrent(
    'is sampled while the sandbox starts, once, and on what later turns go on from',
    async () => {
      const request = { instruction: 'Another instruction.', system_prompt: 'Another system.' };
      (await askedEarly('early', { request }))();
      expect(await stage.result('early')).toMatchObject({ reward: 1, turns: 4, retries: [] });
      const [first, second] = stage.calls('early').map(({ body }) => body);
      expect(stage.turnsAsked('early')).toEqual([0, 1, 2, 3]);
      expect(first).toEqual({ ...second, messages: second.messages.slice(0, 2) });
      expect(first.messages.map(({ content }) => content)).toEqual([
        'Another system.',
        'Another instruction.',
      ]);
    },
  );

  test.concurrent('of the tool agent is too', async () => {
    const script: Answer[] = [
      { message: toolCall('bash', JSON.stringify({ command: FIX })) },
      { message: { role: 'assistant', content: 'Done.' } },
    ];
    (await askedEarly('tool', { script, request: { agent: { name: 'tool' } } }))();
    expect(await stage.result('tool')).toMatchObject({ reward: 1, turns: 2 });
    expect(stage.turnsAsked('tool')).toEqual([0, 1]);
  });

  test.concurrent("that is slow, or fails for a while, is the agent's own call from then on", async () => {
    let answer: (command: string) => void;
    const slow = new Promise<string>((resolve) => (answer = resolve));
    const script = ({ turn }) =>
      stage.calls('slow').length === 1 ? { status: 500 } : turn === 0 ? slow : SCRIPT[turn];
    (await askedEarly('slow', { script }))();
    await eventually('the agent to show the call', async () => {
      const { step, progress } = await stage.get('slow');
      return step === 'agent' && progress.doing === 'retrying' && progress.last_error.includes('HTTP 500');
    });
    answer(SCRIPT[0]);
    expect(await stage.result('slow')).toMatchObject({
      reward: 1,
      retries: [{ step: 'policy', attempt: 2 }],
    });
    expect(stage.turnsAsked('slow')).toEqual([0, 0, 1, 2, 3]);
  });

  test.concurrent('that is refused is not asked for again', async () => {
    (await askedEarly('refused', { script: [{ status: 401 }] }))();
    expect(await stage.result('refused')).toMatchObject({
      reward: null,
      error: { kind: 'policy_server', message: expect.stringContaining('Check the API key') },
    });
    expect(stage.turnsAsked('refused')).toEqual([0]);
  });

  test.concurrent('is held by a pause, waited for by one, and dropped by a cancel', async () => {
    const pause = { labels: { run: 'paused' } };
    await stage.http('POST', '/v1/pause', pause);
    await stage.begin('paused', { script: stall, request: pause });
    await stage.held('paused');
    expect(stage.calls('paused')).toEqual([]);
    await stage.cancel('paused');

    const counted = { labels: { run: 'counted' } };
    const release = await askedEarly('counted', { script: stall, request: counted });
    expect((await stage.http('POST', '/v1/pause?wait=1', counted)).body.calls_under_way).toBe(1);
    await stage.cancel('counted');
    await eventually('the call to be dropped', () => stage.calls('counted')[0].dropped);
    release();
    expect(await stage.result('counted')).toMatchObject({ status: 'aborted', turns: 0 });
    expect(await stage.leftovers('counted')).toEqual(NOTHING);
  });

  test.concurrent('is not sampled for a task whose image cannot be built', async () => {
    const files = { 'task.toml': '', 'environment/Dockerfile': `FROM ${BASE_IMAGE}\nRUN exit 3\n` };
    expect(await stage.play('unbuilt', { files })).toMatchObject({ reward: null, error: { kind: 'task' } });
    expect(stage.calls('unbuilt')).toEqual([]);
  });

  test('is left for the next worker by one that dies before the sandbox is up', async () => {
    await stage.park('killed', 'create');
    await eventually('the reply to be kept', () =>
      readdirSync(join(stage.dataDir, 'slots', 'killed@1')).includes('outcome-agent-ahead'),
    );
    await stage.worker.stop('SIGKILL');
    await stage.startWorker();
    expect(await stage.result('killed')).toMatchObject({ reward: 1, turns: 4 });
    expect(stage.turnsAsked('killed')).toEqual([0, 1, 2, 3]);
  });

  test('is sampled once by two workers that share a data directory', async () => {
    await stage.startWorker();
    const ids = ['a', 'b', 'c', 'd'];
    let answer: (command: string) => void;
    const slow = new Promise<string>((resolve) => (answer = resolve));
    for (const id of ids) await stage.begin(id, { script: ({ turn }) => (turn === 0 ? slow : SUBMIT) });
    for (const id of ids)
      await eventually(`the agent of ${id} to wait for its call`, async () => {
        const { step, progress } = await stage.get(id);
        return step === 'agent' && progress.doing === 'sampling';
      });
    answer(FIX);
    for (const id of ids) {
      expect(await stage.result(id)).toMatchObject({ reward: 1 });
      expect(stage.turnsAsked(id)).toEqual([0, 1]);
    }
  });
});
