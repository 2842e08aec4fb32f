/**
 * Has the release write the files under written/: `npx tsx test/upgrade/record.ts`. They stand for what users have on disk,
 * so never edit them to suit the code. Only the temporary folder's path is replaced, by "/recorded".
 */
import { cpSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { calls, DONE } from '../activities/tools/support';
import { Deployment } from '../support/deployment';
import setUp from '../support/global-setup';
import tearDown from '../support/global-teardown';
import { stall, startPolicy, SUBMIT } from '../support/policy';
import { eventually } from '../support/processes';
import { buildRelease, RELEASE as build } from './release';
import { startTokenPolicy } from './tokens';

const WRITTEN = join(__dirname, 'written');
const HELLO = 'echo hello >hello.txt';

async function record(deployment: Deployment, engines) {
  const policy = await startPolicy(({ turn, body: { model } }) => {
    if (model === 'refused') return { status: 401 };
    if (turn === 0) return calls(['bash', { command: HELLO }]);
    return model === 'sampling' ? stall() : DONE;
  });
  const tool = (model: string) => ({
    agent: { name: 'tool' },
    tool_selection: ['bash'],
    policy: { ...policy.spec, model },
  });
  await Promise.all([deployment.startGateway({ build }), deployment.startWorker({ build })]);

  await deployment.run('tokens', { ...engines[0].request, credit: { utility: 'reward' } });
  await deployment.run('refused', tool('refused'));
  await deployment.submitGroup('group', { agent: { name: 'oracle' }, n: 2, labels: { run: 'group' } });
  await deployment.groupResult('group');
  await deployment.cli(['run', 'hello', '--agent', 'nop', '--name', 'named'], { build }).exited;
  await deployment.http('POST', '/v1/pause', { labels: { run: 'paused' } });
  await deployment.http('DELETE', '/v1/trials/cancelled');

  // Three leases, each with a retry.
  deployment.addTask('slow', {
    'tests/test.sh': `#!/bin/bash\ntouch ${deployment.tasksDir}/verifying; sleep 600\n`,
  });
  await deployment.submit('routing', engines[1].request);
  await deployment.submit('sampling', tool('sampling'));
  await deployment.submit('verifying', { ...tool('verifying'), task: 'slow' });
  const stalled = () =>
    policy.calls.filter(({ turn, body }) => turn === 1 && body.model === 'sampling').length;
  const isParked = (attempt: number) => stalled() === attempt && engines[1].calls.length === 1 + attempt;
  await eventually(
    'the trials to park',
    () => isParked(1) && readdirSync(deployment.tasksDir).includes('verifying'),
  );
  await deployment.worker.stop('SIGKILL');
  await deployment.startWorker({ build });
  await eventually('their retries', () => isParked(2));
  await deployment.worker.stop('SIGKILL');
  policy.close();

  rmSync(WRITTEN, { recursive: true, force: true });
  cpSync(deployment.trialsDir, join(WRITTEN, 'store'), { recursive: true });
  cpSync(join(deployment.dataDir, 'slots'), join(WRITTEN, 'slots'), { recursive: true });
  writeFileSync(
    join(WRITTEN, 'requests.json'),
    JSON.stringify(Object.fromEntries(deployment.submitted), null, 2),
  );
}

function replaceTemporaryPaths() {
  for (const name of readdirSync(WRITTEN, { recursive: true, encoding: 'utf8' })) {
    const file = join(WRITTEN, name);
    if (statSync(file).isDirectory()) continue;
    writeFileSync(
      file,
      readFileSync(file, 'latin1').replaceAll(process.env.TRIALFLOW_TEST_TMP, '/recorded'),
      'latin1',
    );
  }
}

async function main() {
  await buildRelease();
  await setUp();
  const engines = [await startTokenPolicy([HELLO, SUBMIT]), await startTokenPolicy([HELLO])];
  const deployment = new Deployment({ sandbox: 'local', flags: engines[0].flags });
  try {
    await record(deployment, engines);
    replaceTemporaryPaths();
  } finally {
    for (const engine of engines) engine.close();
    await deployment.close();
    tearDown();
  }
}

void main();
