/** Drives an external agent over HTTP, as its owner would. */
import { randomUUID } from 'node:crypto';
import type { Deployment } from './deployment';

export function ownerOf(deployment: Deployment, id: string, headers: Record<string, string> = {}) {
  const call = (method: string, path: string, json?: unknown, more = {}) =>
    deployment.http(method, `/v1/trials/${id}${path}`, json, { ...headers, ...more });
  const file = async (method: string, query: Record<string, string>, body?) => {
    const url = `${deployment.url}/v1/trials/${id}/files?${new URLSearchParams(query)}`;
    const response = await fetch(url, { method, body, headers, duplex: 'half' } as RequestInit);
    const bytes = Buffer.from(await response.arrayBuffer());
    return {
      status: response.status,
      bytes,
      code: response.ok ? undefined : JSON.parse(String(bytes)).error.code,
    };
  };
  let commands = 0;
  const put = (n: number, command: string, more = {}) => call('PUT', `/commands/${n}`, { command, ...more });
  return {
    id,
    call,
    put,
    /** Under the next number. Gives the answer's body. */
    run: async (command: string, more = {}) => (await put(commands++, command, more)).body,
    write: (path: string, body, query = {}) => file('PUT', { path, ...query }, body),
    read: (path: string, query = {}) => file('GET', { path, ...query }),
    submit: async () => (await call('POST', '/submit?wait=100')).body,
  };
}

export async function openSandbox(
  deployment: Deployment,
  { agent, ...request }: Record<string, unknown> & { agent?: object } = {},
) {
  const id = randomUUID();
  await deployment.submit(id, { agent: { name: 'external', ...agent }, ...request });
  return ownerOf(deployment, id);
}
