/** What is settled before any cluster is asked. */
import { expect, test } from '@jest/globals';
import { join } from 'node:path';
import { readTemplate } from '../../../activities/sandbox/kubernetes/template';
import { createProvider } from '../../../activities/sandbox/providers';
import { obstacles } from '../../../activities/sandbox/runnable';
import { loadTask } from '../../../activities/task/task';
import { runCli } from '../../support/processes';
import { makeTask, tempDir, writeFiles } from '../../support/tasks';

const saved = (content: string | Buffer) => join(writeFiles(tempDir(), { file: content }), 'file');

test('a template is the same as Windows saves it, and may be empty', () => {
  const text = 'apiVersion: v1\nkind: Pod\nspec:\n  runtimeClassName: gvisor\n';
  const windows = Buffer.from(`\uFEFF${text.replaceAll('\n', '\r\n')}`, 'utf16le');
  expect(readTemplate(saved(windows))).toEqual(readTemplate(saved(text)));
  expect(readTemplate(saved(text)).spec.runtimeClassName).toBe('gvisor');
  expect(readTemplate(saved('# nothing yet\n'))).toEqual(readTemplate(undefined));
});

test.each([
  ['runtimeClassName: gvisor', /Unrecognized key: "runtimeClassName"/],
  ['spec: { hostNetwork: true }', /spec.hostNetwork: would give the policy the node's network/],
  ['spec: { automountServiceAccountToken: true }', /would give the policy a token/],
  ['spec: { securityContext: { runAsNonRoot: true } }', /runAsNonRoot: cannot hold/],
  [
    'spec: { containers: [{ name: sandbox, securityContext: { capabilities: { drop: [ALL] } } }] }',
    /drop.0: is needed/,
  ],
  ['spec: { restartPolicy: Always }', /spec.restartPolicy: must be Never/],
  ['spec: { containers: [{ name: proxy }] }', /must be "sandbox". Put a sidecar in initContainers/],
  ['spec: { containers: [{ name: sandbox, image: x }] }', /image: is the task's/],
])('the template %j is refused', (text, message) => {
  expect(() => readTemplate(saved(text))).toThrow(message);
});

test.each([
  [{}, 'environment/Dockerfile without --image-registry'],
  [{ 'environment/docker-compose.yaml': '' }, 'environment/docker-compose.yaml'],
  [
    { 'task.toml': 'environment = { network_mode = "allowlist", allowed_hosts = ["a.test"] }' },
    'network_mode = "allowlist"',
  ],
])('the task %j is refused by name', (files, gap) => {
  const provider = createProvider('kubernetes', { hostId: 'h', dataDir: tempDir(), pidsLimit: 1 });
  const venue = { sandbox: 'kubernetes', provider, allowEnv: [] };
  expect(obstacles(loadTask(makeTask(files)), { agent: { name: 'nop' }, guards: {} }, venue)[0]).toContain(
    `The kubernetes sandbox does not support ${gap}`,
  );
});

test.each([
  [['--image-registry', 'https://registry.test'], '', /--image-registry.*no scheme or tag/],
  [['--kube-namespace', 'My Team'], '', /--kube-namespace.*lower-case/],
  [['--kube-pod-template', '/no/such.yaml'], '', /pod template \/no\/such.yaml: it does not exist/],
  [[], 'clusters: []', /No Kubernetes cluster is configured/],
  [[], 'users: [{ token: hunter2', /^(?![^]*hunter2).*Cannot read the kubeconfig/],
])('a worker with %j and the kubeconfig %j names the cause', async (flags, config, message) => {
  const args = ['worker', '--sandbox', 'kubernetes', '--data-dir', tempDir(), ...flags];
  const { code, stderr } = await runCli(args, { KUBECONFIG: saved(config) });
  expect([code, stderr]).toEqual([2, expect.stringMatching(message)]);
});
