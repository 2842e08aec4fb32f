import { expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { execFileSync } from 'node:child_process';
import { nullOn } from '../../../activities/sandbox/docker/engine';
import { createProvider } from '../../../activities/sandbox/providers';
import { SandboxLostError } from '../../../activities/sandbox/sandbox';
import { podOf } from '../../support/kubernetes';
import { describeEachSandbox, hasEngine, outputOf, run, until, untilFile, useHost } from './harness';

test('an unknown sandbox is refused with the names that exist', () => {
  expect(() => createProvider('dokcer', { hostId: 'h', dataDir: '.', pidsLimit: 1 })).toThrow(
    'Unknown sandbox "dokcer". The sandboxes are: docker, bubblewrap, apptainer, swerex, kubernetes, local.',
  );
});

describeEachSandbox('lifecycle', (host, kind) => {
  const neighbour = useHost(kind);

  test('the back end describes itself', async () => {
    expect(await host.provider.check()).toMatch(
      /^(bash|Docker|Kubernetes|SWE-ReX|bubblewrap|apptainer|singularity\S*) \d/,
    );
  });

  test('creating again adopts the sandbox', async () => {
    const spec = host.spec();
    await run(await host.create(spec), 'echo kept >file');
    const adopted = await host.newProvider().create(spec, new AbortController().signal);
    expect(await outputOf(adopted, 'cat file')).toBe('kept\n');
    expect(await host.provider.list(spec.trialId)).toHaveLength(1);
  });

  test('two creates at once make one sandbox', async () => {
    const spec = host.spec();
    const [first, second] = await Promise.all([host.create(spec), host.create(spec)]);
    await run(first, 'echo shared >file');
    expect(await outputOf(second, 'cat file')).toBe('shared\n');
  });

  test("a host lists its own sandboxes, and cannot destroy another's", async () => {
    const spec = host.spec();
    const { trialId } = spec;
    const [theirs] = await Promise.all([
      neighbour.create({ ...spec, role: 'theirs' }),
      host.create(spec),
      host.create({ ...spec, role: 'verify1' }),
    ]);
    const roles = (await host.provider.list(trialId)).map((ref) => ref.role);
    expect(roles.sort()).toEqual(['main', 'verify1']);
    await host.provider.destroy({ trialId, role: 'theirs' });
    expect(await neighbour.provider.list()).toEqual([{ trialId, role: 'theirs' }]);
    expect(await outputOf(theirs, 'echo fine')).toBe('fine\n');
  });

  test('destroying succeeds twice, and twice at once', async () => {
    const spec = host.spec();
    await host.create(spec);
    await Promise.all([host.provider.destroy(spec), host.newProvider().destroy(spec)]);
    expect(await host.provider.list(spec.trialId)).toEqual([]);
    await host.provider.destroy(spec);
    await expect(host.provider.open(spec)).rejects.toThrow(SandboxLostError);
  });

  test('a sandbox that is taken away during a command is lost, and its name can be used again', async () => {
    const spec = host.spec();
    const sandbox = await host.create(spec);
    const running = run(sandbox, 'touch started; sleep 600').catch((error) => error);
    await untilFile(sandbox, 'started');
    await host.newProvider().destroy(spec);
    expect(await running).toBeInstanceOf(SandboxLostError);
    await expect(run(sandbox, 'true')).rejects.toThrow(SandboxLostError);
    await expect(sandbox.assertAlive()).rejects.toThrow(SandboxLostError);
    await expect(host.provider.open(spec)).rejects.toThrow(SandboxLostError);
    expect(await outputOf(await host.create(spec), 'ls')).toBe('');
  });

  test('a sandbox ends itself when it expires, with no worker', async () => {
    const worker = host.newProvider();
    const spec = host.spec({}, { expiresAt: Date.now() + 2000 });
    // On a slow machine it expires while it is being made.
    await worker.create(spec, new AbortController().signal).catch((error) => {
      expect(error).toBeInstanceOf(SandboxLostError);
    });
    worker.close();
    // A pod that has ended stays listed, until its host's reaper deletes it.
    await until(async () =>
      kind === 'kubernetes'
        ? !['Pending', 'Running'].includes((await podOf(host.hostId, spec)).status.phase)
        : (await host.provider.list(spec.trialId)).length === 0,
    );
    expect(Date.now()).toBeGreaterThan(spec.expiresAt - 1000);
  });

  test('destroying ends background processes', async () => {
    const spec = host.spec();
    const name = `job-${spec.trialId}`;
    const job = `bash -c 'exec -a ${name} sleep 600'`;
    await run(await host.create(spec), `${job} & (setsid env -i ${job} >/dev/null 2>&1 &)`);
    const count = () => jobsNamed(name, hasEngine(kind) && `trialflow-${host.hostId}-${spec.trialId}-main`);
    await until(async () => (await count()) === 2);
    await host.provider.destroy(spec);
    expect(await count()).toBe(0);
  });
});

/** The engine may be on another machine, so it is asked about a container's processes. */
async function jobsNamed(name, container) {
  const commands = container
    ? await new Docker()
        .getContainer(container)
        .top()
        .then(({ Processes }) => Processes.map((row) => row.at(-1)))
        .catch(nullOn(404))
    : execFileSync('ps', ['-e', '-o', 'args='], { encoding: 'utf8' }).split('\n');
  return (commands ?? []).filter((command) => command.startsWith(name)).length;
}
