/** What a pod is made of, and how its end is read. The commands here wreck the sandboxes that they run in. */
import { expect, test } from '@jest/globals';
import { setTimeout as sleep } from 'node:timers/promises';
import { podName } from '../../../../activities/sandbox/kubernetes/manifest';
import { createProvider } from '../../../../activities/sandbox/providers';
import { SandboxBrokenError, SandboxLostError } from '../../../../activities/sandbox/sandbox';
import { BASE_IMAGE } from '../../../support/base-image';
import { apply, kubectl, onCluster, podOf } from '../../../support/kubernetes';
import { needsSandbox } from '../../../support/skip';
import { tempDir, writeFiles } from '../../../support/tasks';
import { imageToml, outputOf, run, unique, until, useHost } from '../harness';
import { asking, NEVER, newNamespace, offer, templateFile, withSandbox } from './support';

needsSandbox('kubernetes').describe('a pod', () => {
  const host = useHost('kubernetes');
  const built = (lines, toml = '') =>
    host.spec({ 'task.toml': toml, 'environment/Dockerfile': `FROM ${BASE_IMAGE}\n${lines}` });
  const failureOf = (work) => work.then(() => undefined).catch((error) => error);

  test.concurrent("has the task's limits and variables, the template's settings, and no token", async () => {
    const runtimeClassName = `class-${unique()}`;
    apply({
      apiVersion: 'node.k8s.io/v1',
      kind: 'RuntimeClass',
      metadata: { name: runtimeClassName },
      handler: 'runc',
    });
    await offer('nvidia.com/gpu', 2);
    const placement = {
      runtimeClassName,
      nodeSelector: { 'kubernetes.io/hostname': 'node1' },
      imagePullSecrets: [{ name: 'login' }],
    };
    const container = {
      name: 'sandbox',
      env: ['SITE', 'TRICKY'].map((name) => ({ name, value: 'template' })),
      resources: { requests: { cpu: '10m', memory: '1Gi' } },
    };
    const template = { metadata: { labels: { team: 7 } }, spec: { ...placement, containers: [container] } };
    const spec = host.spec(
      { 'task.toml': imageToml('cpus = 0.5\nmemory_mb = 200\nstorage_mb = 100\ngpus = 2') },
      { trialId: `_A.${'long'.repeat(30)}`, env: { TRICKY: '$(SITE) $$ "x"\n' } },
    );
    await withSandbox(host, { template_file: templateFile(template) }, spec, async (sandbox) => {
      const pod = await podOf(host.hostId, spec);
      expect(pod).toMatchObject({
        metadata: { labels: { team: '7' } },
        spec: { ...placement, nodeName: 'node1' },
      });
      expect(pod.spec.containers[0].resources).toEqual({
        requests: { cpu: '10m', memory: '200Mi', 'ephemeral-storage': '100Mi', 'nvidia.com/gpu': '2' },
        limits: { cpu: '500m', memory: '200Mi', 'ephemeral-storage': '4196Mi', 'nvidia.com/gpu': '2' },
      });
      const script = 'printf "%s|" "$SITE" "$TRICKY"; ls /var/run/secrets 2>/dev/null';
      expect(await outputOf(sandbox, script)).toBe('template|$(SITE) $$ "x"\n|');
    });
  });

  test.concurrent("is refused in the API server's words for a field that it does not know", async () => {
    const provider = host.newProvider({
      template_file: templateFile({ spec: { nodeSelektor: { a: 'b' } } }),
    });
    await expect(provider.check()).rejects.toThrow('unknown field "spec.nodeSelektor"');
    await expect(host.newProvider({ namespace: 'absent' }).check()).rejects.toThrow('"absent" not found');
    await expect(provider.create(host.spec(), NEVER)).rejects.toMatchObject({
      kind: 'sandbox',
      message: expect.stringContaining('unknown field "spec.nodeSelektor"'),
    });
  });

  test.concurrent.each(['no/such-image:1', 'Not An Image'])("of %j is the task's fault", async (image) => {
    const spec = host.spec({ 'task.toml': `environment.docker_image = "${image}"` });
    await expect(host.create(spec)).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringContaining(image),
    });
  });

  test.concurrent.each(['["/bin/bash"]', '["python3"]', '["sh", "-c"]'])(
    'starts though its ENTRYPOINT is %s',
    async (entrypoint) => {
      const sandbox = await host.create(built(`ENTRYPOINT ${entrypoint}`));
      expect(await outputOf(sandbox, 'echo up')).toBe('up\n');
    },
  );

  test.concurrent("is refused if an ENTRYPOINT has written as root what was to be its user's", async () => {
    const asNobody = (first) =>
      host.create(
        built(`USER nobody\nENTRYPOINT ["sh", "-c", "${first}; exec $0"]`, 'environment.workdir = "/new"'),
      );
    const [idle, refusal] = await Promise.all([asNobody(':'), failureOf(asNobody('mkdir /tmp/state'))]);
    expect(await outputOf(idle, 'id -un')).toBe('nobody\n');
    expect(refusal).toMatchObject({ kind: 'task', message: expect.stringContaining('wrote /tmp/state') });
  });

  test.concurrent("whose ENTRYPOINT exits is the task's fault", async () => {
    await expect(host.create(built('ENTRYPOINT exit 3'))).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringMatching(/exited with 3.*An ENTRYPOINT must stay up/),
    });
  });

  test.concurrent(
    'that a command ends through its ENTRYPOINT is broken, for the next worker too',
    async () => {
      const spec = built('ENTRYPOINT ["sh", "-c", "\\"$0\\"; exit $?"]');
      const errors = [await failureOf(run(await host.create(spec), 'kill -9 -1; sleep 600'))];
      errors.push(await failureOf(run(await host.newProvider().open(spec), 'true')));
      for (const error of errors) expect(error).toEqual(expect.any(SandboxBrokenError));
    },
  );

  test.concurrent(
    'whose first process is killed at its own memory limit is broken, whatever its sidecar does',
    async () => {
      const hog = '"$0" & until [ -e /go ]; do sleep 0.1; done; exec tail /dev/zero';
      const sidecar = { name: 'side', image: BASE_IMAGE, command: ['sleep', '600'], restartPolicy: 'Always' };
      const provider = host.newProvider({
        template_file: templateFile({ spec: { initContainers: [sidecar] } }),
      });
      const spec = built(`ENTRYPOINT ${JSON.stringify(['sh', '-c', hog])}`, 'environment.memory_mb = 64');
      const sandbox = await provider.create(spec, NEVER);
      const script = 'echo 1000 >/proc/1/oom_score_adj; touch /go; sleep 600';
      expect(await failureOf(run(sandbox, script))).toMatchObject({ ownLimit: 'memory', usable: false });
    },
  );

  test.concurrent('that is evicted at its own storage limit is broken, and not lost', async () => {
    const settings = { template_file: templateFile(asking({ 'ephemeral-storage': '20Mi' })) };
    await withSandbox(host, settings, host.spec(), async (sandbox) => {
      const error = await failureOf(
        run(sandbox, 'head -c 50000000 /dev/zero >big; sleep 600', { timeoutMs: 600_000 }),
      );
      expect(error).toMatchObject({ ownLimit: 'storage', detail: expect.stringContaining('evicted') });
    });
  });

  test.concurrent(
    "waits for room with the scheduler's reason, and is lost when it is preempted",
    async () => {
      const [resource, priorityClassName] = [`test.invalid/${unique()}`, `high-${unique()}`];
      apply({
        apiVersion: 'scheduling.k8s.io/v1',
        kind: 'PriorityClass',
        metadata: { name: priorityClassName },
        value: 9,
      });
      const template = asking({ [resource]: 1 });
      const waits = [];
      const spec = host.spec({}, { onWait: (wait) => waits.push(wait) });
      const created = host.newProvider({ template_file: templateFile(template) }).create(spec, NEVER);
      await until(() => waits.some(Boolean));
      expect(waits.find(Boolean)).toEqual({
        why: expect.stringContaining(`Insufficient ${resource}`),
        isForRoom: true,
      });
      await offer(resource, 1);
      const running = failureOf(run(await created, 'sleep 600'));
      expect(waits.at(-1)).toBeUndefined();

      const urgent = host.newProvider({
        template_file: templateFile(template),
        verifier_priority: priorityClassName,
      });
      await urgent.create(host.spec({}, { isUrgent: true }), NEVER);
      expect(await running).toEqual(expect.any(SandboxLostError));
      expect((await running).message).toContain('Preemption');
    },
  );

  test.concurrent('that is deleted before it has started is made again', async () => {
    const resource = `test.invalid/${unique()}`;
    const spec = host.spec();
    const created = host
      .newProvider({ template_file: templateFile(asking({ [resource]: 1 })) })
      .create(spec, NEVER);
    await until(() => podOf(host.hostId, spec));
    await kubectl('delete', 'pod', podName(host.hostId, spec), '--wait=false');
    await offer(resource, 1);
    expect(await outputOf(await created, 'echo up')).toBe('up\n');
  });

  test.concurrent('waits for its quota, and a wait that is given up leaves nothing', async () => {
    const namespace = await newNamespace();
    apply({
      apiVersion: 'v1',
      kind: 'ResourceQuota',
      metadata: { name: 'one', namespace },
      spec: { hard: { pods: 1 } },
    });
    const [first, waits, cancel] = [host.spec(), [], new AbortController()];
    const [second, third] = [2, 3].map((n) => host.spec({}, { onWait: (wait) => (waits[n] ??= wait) }));
    const provider = host.newProvider({ namespace });
    // The second finds the quota full of the very pod that it wants.
    await Promise.all([provider, host.newProvider({ namespace })].map((each) => each.create(first, NEVER)));
    const [created, cancelled] = [
      provider.create(second, NEVER),
      failureOf(provider.create(third, cancel.signal)),
    ];
    await until(() => waits[2] && waits[3]);
    expect(waits[2]).toEqual({ why: expect.stringMatching(/^exceeded quota: one/), isForRoom: true });
    cancel.abort();
    await cancelled;
    await Promise.all([provider.destroy(third), provider.destroy(first)]);
    expect(await outputOf(await created, 'echo up')).toBe('up\n');
    await provider.destroy(second);
    expect(await kubectl('get', 'pods', '-n', namespace, '-o=name')).toBe('');
  });

  test.concurrent("that is larger than its whole quota is the task's fault", async () => {
    const namespace = await newNamespace();
    const hard = { 'limits.cpu': 1 };
    apply({
      apiVersion: 'v1',
      kind: 'ResourceQuota',
      metadata: { name: 'small', namespace },
      spec: { hard },
    });
    const spec = host.spec({ 'task.toml': imageToml('cpus = 2') });
    await expect(withSandbox(host, { namespace }, spec, () => 'it started')).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringContaining('requested: limits.cpu=2'),
    });
  });

  test.concurrent('takes an upload after a command has removed its working directory', async () => {
    const sandbox = await host.create();
    await Promise.all([run(sandbox, 'rm -rf /app; sleep 2'), sleep(1000).then(() => sandbox.diskUsage())]);
    // The second connection that this wanted was refused, which is no excuse for the policy.
    expect([sandbox.isStalled(), sandbox.wasJustCutOff()]).toEqual([false, false]);
    await sandbox.upload(writeFiles(tempDir(), { file: 'there' }), '/tmp');
    expect(await outputOf(sandbox, 'cat /tmp/file')).toBe('there');
  });

  test.concurrent("in which a neighbour's limit kills a command is not to blame", async () => {
    const spec = host.spec({ 'task.toml': imageToml('memory_mb = 1000') });
    const sandbox = await host.create(spec);
    // A node's own limit, in small: that of the group above the container's.
    const {
      metadata,
      spec: { nodeName },
    } = await podOf(host.hostId, spec);
    const squeeze = `cd /sys/fs/cgroup/memory/kubepods/*/pod${metadata.uid} && echo 100000000 >memory.limit_in_bytes`;
    await onCluster('node', nodeName.at(-1), 'bash', '-c', squeeze);
    await expect(run(sandbox, 'tail /dev/zero')).rejects.toThrow('ran short of disk or memory');
    expect(sandbox.hostTroubles()).toEqual([expect.stringContaining('the host ran out of memory')]);
  });

  test.concurrent("whose host has forgotten it is still listed, and no stranger's is", async () => {
    const spec = host.spec();
    await host.create(spec);
    const settings = { hostId: host.hostId, dataDir: `${host.dataDir}/other`, pidsLimit: 1 };
    const [same, other] = [settings, { ...settings, hostId: 'stranger' }].map((each) =>
      createProvider('kubernetes', each),
    );
    const listed = await Promise.all([same.list(spec.trialId), other.list()]);
    for (const provider of [same, other]) provider.close();
    expect(listed).toEqual([[{ trialId: spec.trialId, role: 'main' }], []]);
  });

  test.concurrent(
    'in which a command has used up the processes is broken, and can be destroyed',
    async () => {
      const spec = host.spec({ 'task.toml': imageToml('cpus = 0.5') });
      const sandbox = await host.create(spec);
      const hog = `python3 -c '
import _thread, os, signal, time
os.kill(int(os.environ["RUNNER"]), signal.SIGKILL)
while True:
    try: _thread.start_new_thread(time.sleep, (600,))
    except RuntimeError: time.sleep(0.001)'`;
      const error = await failureOf(run(sandbox, `RUNNER=$PPID ${hog}`));
      await host.provider.destroy(spec);
      expect(error).toEqual(expect.any(SandboxBrokenError));
      expect(await podOf(host.hostId, spec)).toBeNull();
    },
  );
});
