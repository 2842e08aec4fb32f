/** The way to the API server, through the official client. That takes most of a second to load, so nothing else imports its values. */
import type * as Client from '@kubernetes/client-node';
import { existsSync } from 'node:fs';
import { homedir } from 'node:os';
import { delimiter, join, resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { InputError, messageOf } from '../../../core/errors';
import { jsonOrNull } from '../../../core/parse';
import type { KubernetesSettings } from '../../../core/pool';
import { variable } from '../../../system/variable';

const REQUEST_TIMEOUT_MS = 30_000;
/** A managed control plane is away for less than this when it is upgraded. */
const PATIENCE_MS = 120_000;

const statusSchema = z.object({ reason: z.string().default(''), message: z.string() });

/** The API server's answer to a request that it did not carry out. The code is 0 if there was none. */
export class ApiError extends Error {
  constructor(
    readonly code: number,
    readonly reason: string,
    message: string,
  ) {
    super(message);
  }

  /** A token may be between two renewals, and a server that has just started knows no rights yet. Ours were checked at the start. */
  get isOutage(): boolean {
    const isUnready = this.code === 403 && /cannot \w+ resource|not yet ready/.test(this.message);
    return isUnready || [0, 401, 408, 429].includes(this.code) || this.code >= 500;
  }
}

/** For `.catch`: these reasons, such as NotFound, are null, and any other error stands. */
export function nullIf(...reasons: string[]): (error: unknown) => null {
  return (error) => {
    if (error instanceof ApiError && reasons.includes(error.reason)) return null;
    throw error;
  };
}

/** Waits that grow to `mostMs`, and differ, so that a fleet does not come back at once. */
export const backoffMs = (tries: number, mostMs: number): number =>
  Math.min(200 * 2 ** tries, mostMs) * (0.75 + Math.random() / 2);

type Api<T> = new (configuration: Client.Configuration) => T;

export class Cluster {
  private constructor(
    readonly client: typeof Client,
    readonly config: Client.KubeConfig,
    /** The files that it was read from. None, in a pod. */
    readonly kubeconfig: string,
    readonly server: string,
    readonly namespace: string,
    /** Aborts when the provider is closed. */
    readonly closed: AbortSignal,
  ) {}

  static async load(
    { kubeconfig, context, namespace }: KubernetesSettings,
    closed: AbortSignal,
  ): Promise<Cluster> {
    const client = await import('@kubernetes/client-node');
    const config = new client.KubeConfig();
    const home = join(homedir(), '.kube', 'config');
    const given = kubeconfig ?? variable('KUBECONFIG') ?? (existsSync(home) ? home : '');
    const files = given.split(delimiter).flatMap((file) => (file === '' ? [] : resolve(file)));
    try {
      for (const file of files) {
        const part = new client.KubeConfig();
        part.loadFromFile(file);
        // As for kubectl, the first file that has a name decides what it means.
        config.clusters.push(...part.clusters);
        config.users.push(...part.users);
        config.contexts.push(...part.contexts);
        config.currentContext ||= part.currentContext;
      }
      if (files.length === 0 && variable('KUBERNETES_SERVICE_HOST')) config.loadFromCluster();
      if (context !== undefined) config.setCurrentContext(context);
    } catch (error) {
      // The lines that the parser quotes may hold a key.
      const cause = messageOf(error).replace(/\n.*/s, '');
      throw new InputError(`Cannot read the kubeconfig: ${cause}. Correct it, or KUBECONFIG.`);
    }
    const server = config.getCurrentCluster()?.server;
    if (server === undefined)
      throw new InputError(
        'No Kubernetes cluster is configured. Set KUBECONFIG, choose a context with "kubectl config use-context", or run in a pod that has a service account.',
      );
    const own = config.getContextObject(config.getCurrentContext())?.namespace;
    return new Cluster(client, config, files.join(delimiter), server, namespace ?? own ?? 'default', closed);
  }

  /** One request, which fails with an ApiError. A `body` goes as it is: the client would drop the fields that it does not know. */
  async call<A, T>(Kind: Api<A>, request: (api: A) => Promise<T>, body?: object): Promise<T> {
    const { client } = this;
    const pre = (context: Client.RequestContext): Promise<Client.RequestContext> => {
      context.setSignal(AbortSignal.timeout(REQUEST_TIMEOUT_MS));
      context.setHeaderParam('User-Agent', 'trialflow');
      if (body) context.setBody(JSON.stringify(body));
      return Promise.resolve(context);
    };
    const configuration = client.createConfiguration({
      baseServer: new client.ServerConfiguration(this.server, {}),
      authMethods: { default: this.config },
      promiseMiddleware: [{ pre, post: (response) => Promise.resolve(response) }],
    });
    try {
      return await request(new Kind(configuration));
    } catch (error) {
      if (!(error instanceof client.ApiException)) throw new ApiError(0, '', messageOf(error));
      const { reason, message } = statusIn(error.body) ?? { reason: '', message: `HTTP ${error.code}` };
      throw new ApiError(error.code, reason, message);
    }
  }

  core<T>(request: (api: Client.CoreV1Api) => Promise<T>, body?: object): Promise<T> {
    return this.call(this.client.CoreV1Api, request, body);
  }

  /** Repeats a request while the API server is away. */
  async patiently<T>(request: () => Promise<T>): Promise<T> {
    for (let tries = 0, giveUpAt = Date.now() + PATIENCE_MS; ; tries++) {
      try {
        return await request();
      } catch (error) {
        if (!(error instanceof ApiError && error.isOutage) || Date.now() > giveUpAt) throw error;
      }
      await sleep(backoffMs(tries, 3000), undefined, { signal: this.closed });
    }
  }
}

/** A proxy in front of the API server answers in words of its own. */
function statusIn(body: unknown): z.output<typeof statusSchema> | undefined {
  return statusSchema.safeParse(typeof body === 'string' ? jsonOrNull(body) : body).data;
}
