/** What a deployment asks of the commands themselves. */
import { afterEach, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { freePort, spawnDevServer, stopDevServer } from '../../temporal/dev-server';
import { ensureTemporalBinary } from '../../temporal/binary';
import { Deployment } from '../support/deployment';
import { runCli } from '../support/processes';
import { makeTask, tempDir } from '../support/tasks';

let deployment: Deployment;
afterEach(() => deployment.close());

test('a gateway and a worker wait for Temporal to come, and are alive without it', async () => {
  const [port, metricsPort] = [await freePort(), await freePort()];
  const env = { TEMPORAL_ADDRESS: `127.0.0.1:${port}`, TRIALFLOW_TOKEN: 'secret' };
  deployment = new Deployment({ sandbox: 'local', env, flags: ['--start-timeout', '100'] });
  const gateway = deployment.cli(['serve', '--no-worker', '--port', '0']);
  const worker = deployment.cli(['worker', '--metrics-port', String(metricsPort)]);
  const impatient = deployment.cli(['serve', '--no-worker', '--port', '0']);
  for (const started of [gateway, worker, impatient])
    await started.logged('Waiting to start: Cannot connect to Temporal');
  expect((await impatient.stop()).code).toBe(2);

  const server = await spawnDevServer(
    await ensureTemporalBinary(console.error),
    tempDir(),
    port,
    await freePort(),
  );
  const ready = await Promise.all([gateway.logged('gateway ready'), worker.logged('metrics ready')]).finally(
    () => stopDevServer(server),
  );
  for (const { url } of ready) expect((await fetch(`${url}/livez`)).status).toBe(200);
  expect((await fetch(`${ready[0].url}/health`)).status).toBe(503);
});

test('--stateful-set is refused outside its pods', async () => {
  deployment = new Deployment({ sandbox: 'local' });
  expect(await deployment.cli(['worker', '--stateful-set', 'workers']).exited).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('is not a pod of the StatefulSet "workers"'),
  });
});

test('a run by URL uploads its folders to a gateway that takes them, and names them to any other', async () => {
  deployment = await new Deployment({ sandbox: 'local' }).start();
  const taking = await deployment.addGateway({ flags: ['--allow-task-upload'] });
  const run = ({ url }: Deployment, dir: string) =>
    runCli(['run', dir, '--agent', 'oracle', '--json', '--url', url, '--data-dir', tempDir()]);
  // The deployment's own "hello" scores 1.
  const mine = makeTask({ 'solution/solve.sh': '#!/bin/bash\n' }, join(tempDir(), 'hello'));
  const [uploaded, named, broken] = await Promise.all([
    run(taking, mine),
    run(deployment, mine),
    run(taking, makeTask({ 'task.toml': '[' })),
  ]);
  expect(JSON.parse(uploaded.stdout)).toMatchObject({ task: 'hello', reward: 0 });
  expect(JSON.parse(named.stdout)).toMatchObject({ task: 'hello', reward: 1 });
  expect(broken).toMatchObject({ code: 2, stderr: expect.stringMatching(/Cannot upload .*task\.toml/) });
});
