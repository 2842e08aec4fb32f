import { join } from 'node:path';
import { stringify } from 'yaml';
import { apply, kubectl } from '../../../support/kubernetes';
import { eventually } from '../../../support/processes';
import { tempDir, writeFiles } from '../../../support/tasks';
import { unique } from '../harness';

export const NEVER = new AbortController().signal;

export const templateFile = (template: object | string) =>
  join(
    writeFiles(tempDir(), { 'pod.yaml': typeof template === 'string' ? template : stringify(template) }),
    'pod.yaml',
  );

export async function newNamespace(labels = {}) {
  const name = `test-${unique()}`;
  apply({ apiVersion: 'v1', kind: 'Namespace', metadata: { name, labels } });
  await eventually('its service account', () => kubectl('get', 'serviceaccount', '-n', name, '-o=name'));
  return name;
}

/** Gives node 1 a resource that no other test asks for, as a device plug-in would. */
export const offer = (resource: string, count: number) =>
  kubectl(
    ...['patch', 'node', 'node1', '--subresource=status', '-p'],
    JSON.stringify({ status: { capacity: { [resource]: count }, allocatable: { [resource]: count } } }),
  );

export const asking = (limits: object) => ({
  spec: { containers: [{ name: 'sandbox', resources: { limits } }] },
});

/** Creates a sandbox on a provider with these settings, uses it and destroys it. */
export async function withSandbox(host, settings: object, spec, use) {
  const provider = host.newProvider(settings);
  try {
    return await use(await provider.create(spec, NEVER), provider);
  } finally {
    await provider.destroy(spec);
  }
}
