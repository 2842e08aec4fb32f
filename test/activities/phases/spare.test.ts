import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { readdirSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { NOTHING } from '../../support/deployment';
import { describeDocker } from '../../support/docker';
import { stall, SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { FIX, Stage } from '../../support/stage';
import { tempDir } from '../../support/tasks';

const VERIFIER = `#!/bin/bash
touch /tmp/parked; until [[ -e /tmp/go ]]; do sleep 0.2; done
grep -c hello hello.txt >/logs/verifier/reward.txt || echo 0 >/logs/verifier/reward.txt
`;
const CREDITED = { reward: 1, retries: [], credit: { status: 'ok', blocks: [{ delta: 1 }] } };

describeDocker("credit's verifications", () => {
  const cpusFull = join(tempDir(), 'full');
  const env = { NODE_OPTIONS: `--require ${join(__dirname, 'cpu-load.cjs')}`, CPUS_FULL: cpusFull };
  const stage = new Stage({ flags: ['--max-concurrent', '4'], env });
  beforeAll(() => stage.start());
  afterEach(async () => {
    rmSync(cpusFull, { force: true });
    await stage.cleared();
    expect(readdirSync(join(stage.dataDir, 'loans.v1'))).toEqual([]);
  });
  afterAll(() => stage.close());

  const begin = (id: string, request = {}) =>
    stage.begin(id, {
      script: [FIX, SUBMIT],
      files: { 'tests/test.sh': VERIFIER },
      request: { credit: { utility: 'reward' }, ...request },
    });

  /** Waits until the trial has just these sandboxes, each with its verifier running. Gives their ids by role. */
  const verifying = (id: string, ...roles: RegExp[]) =>
    eventually(`${id} to verify in ${roles.join()}`, async () => {
      const all = await stage.containers(id);
      const ids = roles.map((role) => all.find(({ Labels }) => role.test(Labels['trialflow.role']))?.Id);
      if (all.length !== roles.length || ids.includes(undefined)) return false;
      const seen = await Promise.all(ids.map((each) => stage.inContainer(each, 'ls /tmp').catch(() => '')));
      return seen.every((names) => names.includes('parked')) && ids;
    });
  const letGo = (ids: string[]) => Promise.all(ids.map((id) => stage.inContainer(id, 'touch /tmp/go')));
  const ALL = [/^main$/, /^spare0control/, /^spare1counterfactual/];

  test('run beside the graded one, each in a slot and on the CPU time that it leaves', async () => {
    await begin('beside');
    const ids = await verifying('beside', ...ALL);
    const inspected = await Promise.all(ids.map((id) => new Docker().getContainer(id).inspect()));
    expect(inspected.map(({ HostConfig }) => HostConfig.CpuShares)).toEqual([0, 2, 2]);
    for (const id of ['next', 'behind']) {
      await stage.begin(id, { script: stall });
      await eventually(`${id} to ask for a slot`, () => stage.pendingActivity(id));
    }
    await eventually('the last slot to be taken', () => stage.calls('next').length > 0);
    expect(await stage.get('behind')).toMatchObject({ status: 'queued' });
    await stage.cancel('behind');
    await stage.cancel('next');

    await letGo(ids);
    expect(await stage.result('beside')).toMatchObject(CREDITED);
  });

  test('take only the slots that are idle, and with none go in turn', async () => {
    await stage.begin('other', { script: stall });
    await eventually('its slot', () => stage.calls('other').length > 0);
    await begin('two');
    await letGo(await verifying('two', /^main$/, /^spare0control/));
    await letGo(await verifying('two', /^counterfactual/));
    expect(await stage.result('two')).toMatchObject(CREDITED);

    await stage.begin('another', { script: stall });
    await eventually('its slot', () => stage.calls('another').length > 0);
    await begin('one');
    for (const role of [/^main$/, /^control/, /^counterfactual/]) await letGo(await verifying('one', role));
    expect(await stage.result('one')).toMatchObject(CREDITED);
    await Promise.all(['other', 'another'].map((id) => stage.cancel(id)));
  });

  test('are given up when the CPUs are full, and made again in turn', async () => {
    await begin('starved', { verify: 'fresh' });
    await verifying('starved', /^verifier/, /^spare0counterfactual/);
    writeFileSync(cpusFull, '');
    for (const role of [/^verifier/, /^counterfactual/]) await letGo(await verifying('starved', role));
    expect(await stage.result('starved')).toMatchObject(CREDITED);
  });

  test('that fail after a short burst on the CPUs are made again in turn', async () => {
    await begin('burst');
    const ids = await verifying('burst', ...ALL);
    for (const file of [`${cpusFull}.looks`, cpusFull]) writeFileSync(file, '');
    await eventually('a second of looks by each', () => statSync(`${cpusFull}.looks`).size >= 20);
    rmSync(cpusFull);
    // On a slow machine the burst outlasts its limit. Both are then gone, and the control is made again too.
    await Promise.allSettled(ids.map((id) => letGo([id])));
    const first = await eventually('a verification in turn', async () =>
      (await stage.containers('burst'))
        .map(({ Labels }) => Labels['trialflow.role'])
        .find((role) => /^co/.test(role)),
    );
    if (first.startsWith('control')) await letGo(await verifying('burst', /^control/));
    await letGo(await verifying('burst', /^counterfactual/));
    expect(await stage.result('burst')).toMatchObject(CREDITED);
  });

  test('that lose their sandbox or give no reward settle nothing', async () => {
    await begin('lost');
    const [main, control, counterfactual] = await verifying('lost', ...ALL);
    await new Docker().getContainer(control).remove({ force: true });
    await stage.inContainer(counterfactual, 'mkdir /logs/verifier/reward.txt; touch /tmp/go');
    await letGo([main]);
    for (const role of [/^control/, /^counterfactual/]) await letGo(await verifying('lost', role));
    expect(await stage.result('lost')).toMatchObject(CREDITED);
  });

  test('leave nothing behind after a cancel, or a worker that died', async () => {
    await begin('cancelled');
    await verifying('cancelled', ...ALL);
    await stage.cancel('cancelled');
    expect(await stage.result('cancelled')).toMatchObject({ status: 'aborted' });
    expect(await stage.leftovers()).toEqual(NOTHING);

    await begin('killed');
    const [main] = await verifying('killed', ...ALL);
    await stage.worker.stop('SIGKILL');
    await stage.startWorker();
    await letGo([main]);
    for (const role of [/^control/, /^counterfactual/])
      await letGo((await verifying('killed', role, ...ALL.slice(1))).slice(0, 1));
    expect(await stage.result('killed')).toMatchObject({ ...CREDITED, retries: [{ step: 'verifier' }] });
    expect(await stage.leftovers()).toEqual(NOTHING);
  });
});
