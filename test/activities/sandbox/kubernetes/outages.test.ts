/** These faults hit the whole cluster, so this suite runs after the others and alone. */
import { expect, test } from '@jest/globals';
import { SandboxLostError } from '../../../../activities/sandbox/sandbox';
import { CutOffError } from '../../../../activities/sandbox/runner';
import { onCluster, podOf } from '../../../support/kubernetes';
import { needsSandbox } from '../../../support/skip';
import { awaitFile, outputOf, run, until, untilFile, useHost } from '../harness';
import { NEVER, templateFile } from './support';

needsSandbox('kubernetes').describe('a command', () => {
  const host = useHost('kubernetes');
  const onNode = (n) => host.newProvider({ template_file: templateFile({ spec: { nodeName: `node${n}` } }) });
  const COUNTED = `echo x >>count; ${awaitFile('go')}; cat count`;

  test('runs once through any number of cut connections and a restart of the API server', async () => {
    const sandbox = await host.create();
    const running = run(sandbox, COUNTED, { timeoutMs: 600_000 });
    const attached = await sandbox.attach('exec cat', undefined);
    const cut = new Promise((resolve) => attached.stdout.on('error', resolve).on('end', resolve).resume());
    for (let drops = 0; drops < 5; drops++) {
      await untilFile(sandbox, 'count');
      await onCluster('drop-connections');
    }
    expect(await cut).toEqual(expect.any(CutOffError));

    const restarted = onCluster('restart-api', '1');
    await until(sandbox.isStalled);
    const created = host.create();
    await restarted;
    await run(sandbox, 'touch go');
    expect(await running).toMatchObject({ output: 'x\n', returncode: 0 });
    // Nothing that ran in it was harmed, so a verdict would stand.
    expect([sandbox.isStalled(), sandbox.hostTroubles(0)]).toEqual([false, []]);
    expect(await outputOf(await created, 'echo up')).toBe('up\n');
  });

  test('whose node loses power is lost, never broken, and its pod is removed', async () => {
    const [provider, spec] = [onNode(2), host.spec()];
    const sandbox = await provider.create(spec, NEVER);
    const running = run(sandbox, COUNTED).catch((error) => error);
    await untilFile(sandbox, 'count');
    await onCluster('kill-node', '2');
    await onCluster('start-node', '2');
    expect(await running).toEqual(expect.any(SandboxLostError));
    await provider.destroy(spec);
    expect(await podOf(host.hostId, spec)).toBeNull();
  });
});
