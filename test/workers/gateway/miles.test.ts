import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { Deployment, NOTHING } from '../../support/deployment';
import { stall, SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { startSessionServer } from './miles-session';

const SOLVE = 'echo hello >hello.txt';
const slow = {
  'task.toml': '[verifier]\ntimeout_sec = 0.05\n',
  'tests/test.sh': '#!/bin/bash\nsleep 1; echo 1 >"$TRIALFLOW_LOGS_DIR/verifier/reward.txt"\n',
};
const deployment = new Deployment({
  sandbox: 'local',
  flags: ['--max-concurrent', '4'],
  tasks: { slow, broken: { 'tests/test.sh': '#!/bin/bash\n' } },
});
let miles: Awaited<ReturnType<typeof startSessionServer>>;

const post = async (url: string, body: object, signal?: AbortSignal) => {
  const response = await fetch(url, {
    method: 'POST',
    headers: { 'content-type': 'application/json' },
    body: JSON.stringify(body),
    signal,
  });
  return response.json();
};
const run = (body: object, signal?: AbortSignal) => post(`${deployment.url}/run`, body, signal);
const labelled = async (instance: string) =>
  (await deployment.http('GET', `/v1/trials?label=miles.instance=${instance}`)).body.trials;

async function anotherGateway(flags: string[] = [], env = {}) {
  const gateway = deployment.cli(['serve', '--no-worker', '--port', '0'], { flags, env });
  return { gateway, url: (await gateway.logged('gateway ready')).url as string };
}

beforeAll(async () => {
  miles = await startSessionServer();
  await deployment.start();
});
afterAll(async () => {
  miles.close();
  await deployment.close();
});

describe('/run', () => {
  test("answers in Harbor's words, echoes replies exactly, and keeps none of the dataset row", async () => {
    const sent = [];
    const fields = {
      patch: 'THE GOLD PATCH',
      api_key: 'dummy',
      max_seq_len: 4000,
      sampling_params: { temperature: 0.7, top_k: 20, max_tokens: 8192, seed: null },
    };
    const { session, body } = miles.open(
      ({ turn, body }) => (sent.push(body), ['ls', SOLVE][turn] ?? SUBMIT),
      fields,
    );
    const answer = await run(body);

    expect(answer).toMatchObject({
      reward: 1,
      exit_status: 'Submitted',
      eval_report: { reward: 1, status: 'scored', credit: null },
    });
    expect(answer.agent_metrics).toMatchObject({
      turns: 3,
      tool_calls: 3,
      n_input_tokens: 450,
      n_output_tokens: 30,
    });
    expect(Object.keys(answer.agent_metrics)).toEqual(
      expect.arrayContaining(['model_query_time_avg', 'eval_time_ratio', 'total_tool_time', 'time_per_turn']),
    );
    expect(session).toMatchObject({ requests: 3, mismatches: 0 });
    expect(sent[2]).toMatchObject({ model: 'm', temperature: 0.7, top_k: 20, max_tokens: 4000 - 160 });
    expect(sent[2]).not.toHaveProperty('seed');
    const history = await deployment.temporal.workflow.getHandle(answer.eval_report.trial_id).fetchHistory();
    const input = history.events[0].workflowExecutionStartedEventAttributes.input.payloads
      .map(({ data }) => Buffer.from(data).toString())
      .join();
    expect(input).toContain('top_k');
    expect(input).not.toContain('GOLD');
  });

  test.each([
    [{ instance_id: '../hello' }, 'InvalidInstanceId'],
    [{ instance_id: undefined }, 'InvalidInstanceId'],
    [{ instance_id: 'absent' }, 'TaskNotFound'],
    [{ session_server_id: '127.0.0.1:1' }, 'InvalidSessionServerId'],
    [{ agent_name: 'terminus-2' }, 'Error: UnsupportedAgent'],
    [{ instance_id: 'broken' }, 'AgentError'],
  ])('%j is HTTP 200 with %s, and is marked as no verdict', async (fields, exit_status) => {
    const { status, body } = await deployment.http('POST', '/run', miles.open([], fields).body);
    expect([status, body]).toMatchObject([
      200,
      { reward: 0, exit_status, eval_report: { status: 'failed' } },
    ]);
  });

  test('a malformed body is 422', async () => {
    const { status, body } = await deployment.http('POST', '/run', { instance_id: 'hello' });
    expect([status, body.error.message]).toEqual([422, expect.stringContaining('base_url')]);
  });

  test('max_seq_len, and a reply that was cut off, end the episode and keep its verdict', async () => {
    const long = miles.open(() => SOLVE, { max_seq_len: 200 });
    const cut = miles.open(({ turn }) => [SOLVE][turn] ?? { command: 'rm *', finish_reason: 'length' });
    const expected = { reward: 1, exit_status: 'SequenceLengthLimitExceeded' };
    expect(await Promise.all([run(long.body), run(cut.body)])).toMatchObject([expected, expected]);
    expect([long.session.requests, cut.session.requests]).toEqual([3, 2]);
  });

  test('a refused call is scored, and its controls go to sessions of their own', async () => {
    const { session, body } = miles.open(({ turn, body }) => {
      if (JSON.stringify(body.messages).includes('"name":"b a s h"'))
        return { status: 500, body: { error: 'no' } };
      return [SOLVE][turn] ?? { command: 'ls', finish_reason: 'tool_calls', tool: 'b a s h' };
    });
    const opened = miles.sessions.length;
    expect(await run(body)).toMatchObject({ reward: 1, eval_report: { stop_reason: 'format_errors' } });
    expect(session).toMatchObject({ requests: 3, commands: [SOLVE, 'ls'] });
    expect(miles.sessions.slice(opened).map(({ isDeleted }) => isDeleted)).toEqual(Array(8).fill(true));
  });

  test("takes Harbor's launch line: --agent-timeout means what it says, and its variables apply", async () => {
    const flags = [
      '--dashboard-port',
      '0',
      '--agent-timeout',
      '2',
      '--agent-setup-timeout',
      '360',
      '--credit',
      '{"utility": "reward"}',
    ];
    const { url, gateway } = await anotherGateway(flags, {
      HARBOR_TIMEOUT_MULTIPLIER: '2000',
      AGENT_MAX_OUTPUT_TOKENS: '77',
    });
    let maxTokens;
    const timedOut = miles.open(
      ({ turn, body }) => ((maxTokens = body.max_tokens), [SOLVE, 'sleep 600'][turn]),
    );
    const answers = await Promise.all([
      post(`${url}/run`, timedOut.body),
      post(`${url}/run`, miles.open([], { instance_id: 'slow' }).body),
      run(miles.open([], { instance_id: 'slow' }).body),
    ]);
    await gateway.stop();

    expect(answers).toMatchObject([
      {
        reward: 1,
        exit_status: 'TimeLimitExceeded',
        eval_report: { status: 'scored', credit: { status: 'ok', blocks: [{ delta: 1 }] } },
      },
      { reward: 1 },
      { reward: 0, eval_report: { status: 'failed', error: { kind: 'verifier' } } },
    ]);
    expect(maxTokens).toBe(77);
  });
});

describe('a chat request whose outcome is unknown', () => {
  const commandsRun = async (answer) =>
    (await deployment.trajectory(answer.eval_report.trial_id)).entries.flatMap((entry) =>
      entry.type === 'command' ? entry.data.command : [],
    );

  test('is not sampled again when the session recorded it', async () => {
    const { session, body } = miles.open(
      ({ turn, sample, drop }) => (sample === 0 && drop(), [SOLVE][turn] ?? SUBMIT),
    );
    expect(await run(body)).toMatchObject({ reward: 1, exit_status: 'Submitted' });
    expect(session).toMatchObject({ requests: 2, mismatches: 0 });
  });

  test('acts on the recorded reply when the lost request finishes during its resend', async () => {
    let resent;
    const { session, body } = miles.open(async ({ sample, drop }) => {
      if (sample > 1) return SUBMIT;
      if (sample === 0) await new Promise((resolve) => (drop(), (resent = resolve)));
      else await eventually('the first to be recorded', () => (resent(), session.records.length === 1));
      return `echo sample ${sample}`;
    });
    const answer = await run(body);
    expect(session.commands).toEqual(['echo sample 0', SUBMIT]);
    expect(await commandsRun(answer)).toEqual(session.commands);
    expect(session.mismatches).toBe(0);
  });

  test('is reconciled after the worker that sent it was killed', async () => {
    let finish;
    const { session, body } = miles.open(({ sample }) =>
      sample === 0 ? new Promise((resolve) => (finish = resolve)) : SUBMIT,
    );
    const answer = run(body);
    await eventually('the request', () => finish);
    await deployment.worker.stop('SIGKILL');
    finish(SOLVE);
    await deployment.startWorker();
    expect(await answer).toMatchObject({ reward: 1, exit_status: 'Submitted' });
    expect(session).toMatchObject({ requests: 2, commands: [SOLVE, SUBMIT] });
  });

  test("fails the trial when the session's earlier turns are not the ones acted on", async () => {
    const { session, body } = miles.open(({ sample, drop }) => {
      if (sample === 1) session.records[0].response.choices[0].message.content = 'another sample';
      if (sample === 1) drop();
      return SOLVE;
    });
    expect(await run(body)).toMatchObject({
      reward: 0,
      exit_status: 'AgentError',
      eval_report: { status: 'failed', error: { kind: 'policy_server' } },
    });
  });

  test.each([
    [404, { error: 'session not found' }, 1, 'failed'],
    [500, { error: 'pretokenized prefix mismatch' }, 1, 'failed'],
    [500, { error: { message: 'the engine fell over' } }, 2, 'scored'],
  ])('HTTP %d %j is sent %d times', async (status, error, requests, outcome) => {
    const { session, body } = miles.open(({ sample }) => (sample === 0 ? { status, body: error } : SUBMIT));
    expect((await run(body)).eval_report.status).toBe(outcome);
    expect(session.requests).toBe(requests);
  });
});

describe('stopping /run trials', () => {
  const stalled = (instance: string) => miles.open(stall, { session_server_instance_id: instance });

  test("a flush through another gateway stops one instance's trials, running, queued and just started, and counts them", async () => {
    const { url, gateway } = await anotherGateway();
    const theirs = [stalled('b'), stalled('b')];
    const kept = theirs.map(({ body }) => run(body));
    await eventually('two to run', () => theirs.every(({ session }) => session.requests === 1));
    const ours = [stalled('a'), stalled('a'), stalled('a')];
    const flushed = ours.map(({ body }) => run(body));
    await eventually(
      'the host to fill',
      async () =>
        (await labelled('a')).length === 3 &&
        ours.filter(({ session }) => session.requests === 1).length === 2,
    );
    expect(
      (await deployment.http('GET', '/clients')).body.clients
        .map((client) => [client.session_server_instance_id, client.trials])
        .sort(),
    ).toEqual([
      ['a', 3],
      ['b', 2],
    ]);

    flushed.push(run(stalled('a').body));
    expect(await post(`${url}/flush`, { session_server_instance_id: 'a' })).toMatchObject({ cancelled: 4 });
    for (const answer of await Promise.all(flushed))
      expect(answer).toMatchObject({ reward: 0, exit_status: 'Flushed', eval_report: { status: 'aborted' } });
    expect(await post(`${url}/flush`, { session_server_instance_id: "nobody's \\" })).toMatchObject({
      cancelled: 0,
    });
    expect((await labelled('b')).map((trial) => trial.status)).toEqual(['running', 'running']);
    expect([...ours, ...theirs].every(({ session }) => session.requests <= 1)).toBe(true);

    expect((await deployment.http('POST', '/flush_all')).body).toEqual({ cancelled: 2 });
    expect((await Promise.all(kept)).map((answer) => answer.exit_status)).toEqual(['Flushed', 'Flushed']);
    expect(await deployment.leftovers()).toEqual(NOTHING);
    await gateway.stop();
  });

  test('a hang-up cancels the trial', async () => {
    const { session, body } = stalled('hangs-up');
    const caller = new AbortController();
    const call = run(body, caller.signal).catch(() => 'gone');
    await eventually('the model call', () => session.requests === 1);
    caller.abort();
    await call;
    const [trial] = await eventually(
      'the listing',
      async () => (await labelled('hangs-up')).length > 0 && labelled('hangs-up'),
    );
    expect((await deployment.result(trial.id)).status).toBe('aborted');
    expect(await deployment.leftovers()).toEqual(NOTHING);
  });

  test("a dead gateway's /run trials are cancelled after the grace period, and its /v1 trials go on", async () => {
    const { url, gateway } = await anotherGateway(['--caller-grace', '3']);
    const [orphan, detached] = [stalled('orphan'), stalled('unused')];
    const call = post(`${url}/run`, orphan.body).catch(() => 'gone');
    const request = { task: 'hello', policy: { base_url: detached.body.base_url, model: 'm' } };
    await fetch(`${url}/v1/trials/detached`, {
      method: 'PUT',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify(request),
    });
    await eventually('both to run', () => orphan.session.requests + detached.session.requests === 2);
    await gateway.stop('SIGKILL');
    await call;

    await eventually('the cancel', async () => (await labelled('orphan'))[0]?.status === 'aborted');
    expect((await deployment.get('detached')).status).toBe('running');
  });
});
