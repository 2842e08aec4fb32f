import { expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { describeDocker } from '../../support/docker';
import { imageToml, outputOf, PIDS_LIMIT, useHost } from './harness';

describeDocker('docker: the container', () => {
  const host = useHost('docker');

  test("has the task's limits, a pid limit, and nothing of the host", async () => {
    const toml = imageToml('cpus = 0.5\nmemory_mb = 128\nnetwork_mode = "no-network"');
    const spec = host.spec({ 'task.toml': toml });
    const sandbox = await host.create(spec);
    expect(
      await new Docker().getContainer(`trialflow-${host.hostId}-${spec.trialId}-main`).inspect(),
    ).toMatchObject({
      Mounts: [],
      HostConfig: {
        NanoCpus: 5e8,
        Memory: 128 * 2 ** 20,
        MemorySwap: 128 * 2 ** 20,
        PidsLimit: PIDS_LIMIT,
        NetworkMode: 'none',
        Privileged: false,
      },
    });
    expect(await outputOf(sandbox, 'pwd; echo "${TRIALFLOW_TEST_TMP-unset}"')).toBe('/app\nunset\n');
  });

  test('starts when the task asks for more CPUs than the engine has', async () => {
    const sandbox = await host.create(host.spec({ 'task.toml': imageToml('cpus = 4096') }));
    expect(await outputOf(sandbox, 'echo up')).toBe('up\n');
  });
});
