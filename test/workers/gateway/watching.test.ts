import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parse } from 'yaml';
import { Deployment } from '../../support/deployment';
import { startPolicy, SUBMIT } from '../../support/policy';
import { eventually, ROOT } from '../../support/processes';
import { startStuck } from '../../support/stuck';

// The worker is on another host than the gateway and the commands.
const deployment = new Deployment({ sandbox: 'local' });
let policy, metricsUrl;
beforeAll(async () => {
  await deployment.startGateway();
  const worker = await deployment.startWorker({ host: deployment.addHost(), flags: ['--metrics-port', '0'] });
  metricsUrl = `${(await worker.logged('metrics ready')).url}/metrics`;
  policy = await startStuck(deployment, 'CUDA is on fire');
});
afterAll(async () => {
  await deployment.close();
  policy.close();
});

const cli = async (...args) => (await deployment.cli(args).exited).stdout;

test('stuck trials say what they are doing, in the API and in ls', async () => {
  const { body } = await deployment.http('GET', '/v1/trials?label=kind=failing');
  expect(body.trials).toMatchObject([
    {
      labels: { step: '3' },
      progress: { doing: 'retrying', last_error: expect.stringContaining('HTTP 500: CUDA is on fire') },
    },
  ]);
  const listed = await cli('ls');
  expect(listed).toMatch(/^failing .* retrying +1 +\d+ s +for \d+ s: .*CUDA is on fire/m);
  expect(listed).toMatch(/^asleep .* command .* for \d+ s: sleep 500/m);
  expect(await cli('ls', '--task', 'other')).toContain('has trials, but none matches the filter');
});

test("another host's trial shows its trajectory so far, with the running command", async () => {
  const { entries, progress } = await deployment.trajectory('asleep');
  expect(entries).toContainEqual(
    expect.objectContaining({ type: 'command', data: expect.objectContaining({ output: 'hello\n' }) }),
  );
  expect(progress).toMatchObject({ doing: 'command', command: 'sleep 500 # CUDA is on fire' });
  expect(await cli('show', 'asleep')).toMatch(
    /bash agent on asleep, temperature 0.7.*tee hello.*Now: command, in turn 1.*\$ sleep 500/s,
  );
});

test('retries are logged and counted as they happen, and the dashboard and alerts name real metrics', async () => {
  expect(await deployment.worker.logged('retrying')).toMatchObject({ trial: 'failing', step: 'policy' });
  const metrics = (await (await fetch(metricsUrl)).text()) + (await deployment.http('GET', '/metrics')).body;
  for (const line of [
    /retries_total{step="policy"} [1-9]/,
    /tokens_total{kind="completion"} 40/,
    /model_seconds_count 4/,
    /queue_seconds_count 4/,
    /live_trials{doing="paused"} 1/,
  ])
    expect(metrics).toMatch(line);
  const read = (file) => parse(readFileSync(join(ROOT, 'deploy', 'monitoring', file), 'utf8'));
  const queries = [
    ...read('grafana.json').panels.flatMap(({ targets }) => targets),
    ...read('alerts.yaml').groups[0].rules,
  ];
  for (const { expr } of queries) {
    const names = expr.match(/trialflow_\w+/g);
    for (const name of names)
      expect(metrics).toContain(`# TYPE ${name.replace(/_(bucket|sum|count)$/, '')} `);
  }
});

test('a pause waits for the calls under way, and a resume says what still holds', async () => {
  let answer;
  const slow = await startPolicy(({ turn }) =>
    turn === 0 ? new Promise((resolve) => (answer = resolve)) : SUBMIT,
  );
  const labels = { kind: 'slow' };
  await deployment.submit('slow', { policy: slow.spec, labels });
  await eventually('its call', () => answer);
  const pause = (wait) => deployment.http('POST', `/v1/pause?wait=${wait}`, { labels });
  expect((await pause(0.2)).body.calls_under_way).toBe(1);
  const failing = await deployment.http('POST', '/v1/pause?wait=0.5', { labels: { kind: 'failing' } });
  expect(failing.body.calls_under_way).toBe(0);
  await deployment.http('POST', '/v1/resume', { labels: { kind: 'failing' } });
  const waiting = pause(60);
  answer('true');
  expect((await waiting).body.calls_under_way).toBe(0);
  await deployment.held('slow');
  expect(slow.calls).toHaveLength(1);
  expect((await deployment.http('POST', '/v1/resume', { labels })).body).toEqual({
    paused: [{ kind: 'held' }],
  });
  await deployment.result('slow').finally(slow.close);
});

test('show --follow prints each turn once, and the request outlives the trial without its secrets', async () => {
  const following = deployment.cli(['show', 'held', '--follow']);
  await eventually('the pause to show', () => following.output.stdout.includes('Now: paused'));
  expect((await deployment.cli(['rm', 'held', '--yes']).exited).stderr).toContain('has not finished');
  await deployment.http('POST', '/v1/resume');
  const { stdout } = await following.exited;
  expect(stdout.match(/^Turn \d|^Verdict: reward 1/gm)).toEqual(['Turn 0', 'Turn 1', 'Verdict: reward 1']);

  expect((await deployment.http('GET', '/v1/trials/held/request')).body).toMatchObject({
    model: 'held',
    trialflow_version: (await cli('--version')).trim(),
    request: { policy: { sampling: { temperature: 0.7, hf_token: '[removed]' } } },
    tools: [{ function: { name: 'bash' } }],
  });
  const found = await deployment.http('GET', '/v1/trials?task=hello&min_reward=1');
  expect(found.body.trials.map(({ id }) => id)).toEqual(['held']);
});

test("the verifier's output is served as text", async () => {
  deployment.addTask('loud', {
    'tests/test.sh': '#!/bin/bash\necho "<b>é"; echo 1 >"$TRIALFLOW_LOGS_DIR/verifier/reward.txt"\n',
  });
  await deployment.run('loud', { task: 'loud', agent: { name: 'nop' } });
  const { body, headers } = await deployment.http('GET', '/v1/trials/loud/verifier');
  expect([body, headers.get('content-type')]).toEqual(['<b>é\n', 'text/plain; charset=utf-8']);
  expect((await deployment.http('GET', '/v1/trials/hung/verifier')).status).toBe(404);
});
