import { expect, test } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { expectExact } from './exact';
import { routingRows } from './mocks/engine';
import { sglang } from './mocks/sglang';
import { vllm } from './mocks/vllm';
import { callText, calling, encode, gate, HELLO, repliesOf, useRig } from './rig';

const { deployment, begin, trial, routedExperts } = useRig();
const experts = { layers: 2, top_k: 4 };

async function post(action: 'pause' | 'resume', labels?: object) {
  expect(await deployment.http('POST', `/v1/${action}`, labels && { labels })).toMatchObject({ status: 200 });
}

// The first half is a complete call but for its closing tag, which a lenient parser would run.
const WHOLE = encode(callText(HELLO));
const HALF = WHOLE.length - 2;

test.concurrent(
  "half a call is continued after an abort and a pause that outlasts the agent's budget",
  async () => {
    const labels = { run: randomUUID() };
    const AGENT_SEC = 6;
    const script = [
      { ids: WHOLE.slice(0, HALF), aborted: true, version: 9 },
      { ids: WHOLE.slice(HALF), version: 10 },
      calling(SUBMIT, { version: 10 }),
    ];
    const started = await begin(
      sglang,
      async (_, index) => {
        if (index === 0) await post('pause', labels);
        return script[index];
      },
      { labels, limits: { agent_timeout_sec: AGENT_SEC }, engine: { experts } },
    );
    await eventually('the abort', () => started.calls[0]?.sampled);
    await sleep(1000 * AGENT_SEC + 500);
    expect(started.calls).toHaveLength(1);
    await post('resume', labels);
    const run = await started.finish();

    expect(run.result).toMatchObject({ status: 'scored', stop_reason: 'submitted', reward: 1, turns: 2 });
    expect(run.commands).toEqual([HELLO, SUBMIT]);
    expect(run.calls[1].prompt).toEqual([...run.calls[0].prompt, ...WHOLE.slice(0, HALF)]);
    expectExact(run);
    const [start, end] = run.tokens.turn_spans[1];
    expect(run.tokens.weight_spans).toEqual([
      { start: 0, end: HALF, version: '9' },
      { start: HALF, end: WHOLE.length, version: '10' },
      { start, end, version: '10' },
    ]);
    expect(run.result.weight_versions).toEqual({ min: '9', max: '10' });
    const { shape, values } = await routedExperts(run.tokens);
    const change = run.calls[1].prompt.length - 1;
    expect([...values]).toEqual([
      ...routingRows(0, change, 9, { experts }),
      ...routingRows(change, shape[0], 10, { experts }),
    ]);
  },
);

test.concurrent.each([sglang, vllm])(
  'a turn of $api survives aborts without tokens or routing, and one just after its last token',
  async (engine) => {
    const script = [
      { ids: [], aborted: true },
      { ids: WHOLE.slice(0, HALF), aborted: true, surplusRows: null },
      { ids: WHOLE.slice(HALF), aborted: true },
    ];
    const run = await trial(engine, script, {
      engine: { experts },
      policy: { sampling: { max_tokens: 400 } },
    });

    expect(run.result).toMatchObject({ status: 'scored', reward: 1, turns: 2 });
    expect(repliesOf(run.tokens)).toEqual([WHOLE, calling(SUBMIT).ids]);
    expect(run.calls.map((call) => call.maxTokens)).toEqual([400, 400, 400 - HALF, 400]);
    expectExact(run);
    const { shape, values } = await routedExperts(run.tokens);
    expect(values).toEqual(routingRows(0, shape[0], 1, { experts }));
  },
);

test.concurrent('a pause holds only the trials that have all its labels', async () => {
  const labels = { run: randomUUID(), split: 'train' };
  await post('pause', labels);
  const paused = await begin(sglang, [], { labels: { ...labels, more: 'x' } });
  const other = await trial(sglang, [], { labels: { ...labels, split: 'eval' } });
  await deployment.held(paused.id);

  expect([other.result.status, paused.calls]).toEqual(['scored', []]);
  await post('resume', labels);
  expect((await paused.finish()).result).toMatchObject({ status: 'scored', turns: 1 });
});

test.concurrent('the deadline stands during a pause, and is not held against the policy', async () => {
  const labels = { run: randomUUID() };
  await post('pause', labels);
  const run = await trial(sglang, [], { labels, limits: { client_timeout_sec: 12 } });

  expect(run.result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'deadline' } });
  expect(run.calls).toEqual([]);
});

test('a killed worker changes neither tokens nor routing, and a pause of all trials outlives it', async () => {
  const script = [HELLO, 'cat hello.txt', 'ls', SUBMIT].map((command, version) =>
    calling(command, { version }),
  );
  const undisturbed = await trial(sglang, script, { engine: { experts } });
  const killed = gate();
  const started = await begin(
    sglang,
    async (_, index) => {
      if (index === 2) await killed.opened;
      return script[index > 2 ? index - 1 : index];
    },
    { engine: { experts } },
  );
  await eventually('the third call', () => started.calls[2]);
  await post('pause');
  await deployment.worker.stop('SIGKILL');
  killed.open();
  await deployment.startWorker();
  await deployment.held(started.id);
  expect(started.calls).toHaveLength(3);
  await post('resume');
  const run = await started.finish();

  expect(run.commands).toEqual(undisturbed.commands);
  expect({ ...run.tokens, routed_experts: null }).toEqual({ ...undisturbed.tokens, routed_experts: null });
  expect(await routedExperts(run.tokens)).toEqual(await routedExperts(undisturbed.tokens));
});
