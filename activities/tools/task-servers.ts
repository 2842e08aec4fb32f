/** A task's own MCP servers. They are inside its sandbox, or on its network, so every byte to them goes through the sandbox. */
import type { Socket } from 'node:net';
import { Duplex } from 'node:stream';
import { connect as connectTls } from 'node:tls';
import { Agent, fetch as undiciFetch, type buildConnector, type RequestInit as UndiciInit } from 'undici';
import { messageOf, TrialError } from '../../core/errors';
import { CutOffError, type Channel } from '../sandbox/runner';
import { SandboxBrokenError, SandboxLostError, type Sandbox } from '../sandbox/sandbox';
import { quoteAll, sh } from '../sandbox/shell';
import type { Markers } from '../state/markers';
import type { McpServer } from '../task/config';
import { resolveWithin } from '../task/host-env';
import type { Task } from '../task/task';
import { McpConnection, openPatiently, type Transport } from './mcp-connection';

type HttpServer = Exclude<McpServer, { transport: 'stdio' }>;

/** Either end's closing ends the other, so no process is left in the sandbox. What the shell prints before the NUL is no error of the tunnel's. */
const tunnel = (host: string, port: string): string =>
  sh`printf '\0' >&2; exec 3<>/dev/tcp/${host}/${port} || exit; exec 2>/dev/null; cat <&3 & cat <&0 >&3 & wait -n; kill $(jobs -p); exit`;

function socketOver(channel: Channel): Duplex {
  let stderr = '';
  channel.stderr.on(
    'data',
    (chunk: Buffer) => (stderr = (stderr + chunk.toString()).replace(/^.*\0/s, '').slice(-300)),
  );
  const socket = new Duplex({
    read: () => channel.stdout.resume(),
    write: (chunk: Buffer, _encoding, done) => void channel.stdin.write(chunk, done),
    destroy(error, done) {
      channel.close();
      done(error);
    },
  });
  channel.stdin.on('error', (error) => socket.destroy(error));
  channel.stdout
    .on('data', (chunk: Buffer) => socket.push(chunk) || channel.stdout.pause())
    .on('error', (error) => socket.destroy(error))
    .on('close', () => (stderr === '' ? socket.push(null) : socket.destroy(new Error(stderr.trim()))));
  // All that undici wants of a real socket.
  return Object.assign(socket, { ref: () => socket, unref: () => socket });
}

/** The connections of one run of an agent. */
export class TaskServers {
  private readonly connections = new Map<string, McpConnection>();
  private dispatcher?: Agent;
  /** Whether a server that was a process of ours has ended with a connection that was cut from outside. */
  private wasCut = false;

  constructor(
    private readonly sandbox: Sandbox,
    private readonly task: Task,
    private readonly allowEnv: string[],
    private readonly markers: Markers,
  ) {}

  get all(): McpServer[] {
    return this.task.environment.mcpServers;
  }

  async connectionTo(name: string): Promise<McpConnection> {
    const server = this.all.findLast((each) => each.name === name);
    if (!server) throw new TrialError('task', `The task no longer has the MCP server "${name}".`);
    const known = this.connections.get(name);
    if (known && !known.closed) return known;
    if (server.transport === 'stdio' && this.markers.serverChanged(name).isSet) {
      const why = `the task's MCP server "${name}" has ended, and what it held of earlier calls is lost`;
      // If this run never had it, it ended with the connection of a worker that died.
      throw known && !this.wasCut ? new SandboxBrokenError(why, true) : new Error(why);
    }
    const opened = await openPatiently(() =>
      McpConnection.open(`task's MCP server "${name}"`, (onStderr) =>
        server.transport === 'stdio'
          ? this.stdio([server.command, ...server.args], onStderr)
          : this.http(server),
      ),
    ).catch((error: unknown) => {
      throw this.isInReach(name) && !(error instanceof SandboxLostError)
        ? new SandboxBrokenError(messageOf(error), true)
        : error;
    });
    this.connections.set(name, opened);
    return opened;
  }

  /** A process of the sandbox, or a Compose service. An address beyond those is out of the policy's reach, as is a cut. */
  isInReach(name: string): boolean {
    if (this.sandbox.wasJustCutOff()) return false;
    const server = this.all.findLast((each) => each.name === name);
    return (
      !server ||
      !('url' in server) ||
      /^(127\.[\d.]+|0\.0\.0\.0|\[::1\]|[\w-]+)$/.test(new URL(server.url).hostname)
    );
  }

  /** Comes before a call that may change what a server holds. One that is a process of ours cannot be started again after that. */
  noteChange(name: string): void {
    this.markers.serverChanged(name).set();
  }

  async close(): Promise<void> {
    await Promise.all([...this.connections.values()].map((connection) => connection.close()));
    await this.dispatcher?.destroy();
  }

  private async stdio(argv: string[], onStderr: (chunk: Buffer) => void): Promise<Transport> {
    // The SDK's client transport insists on starting the process itself. Its server's speaks the same lines over any two streams.
    const { StdioServerTransport } = await import('@modelcontextprotocol/sdk/server/stdio.js');
    const script = sh`cd -- ${this.sandbox.paths.workdir}; exec ` + quoteAll(argv);
    const channel = await this.sandbox.attach(script, this.task.agent.user);
    channel.stdout.on('error', (error) => (this.wasCut ||= error instanceof CutOffError));
    const transport = new StdioServerTransport(channel.stdout, channel.stdin);
    const close = transport.close.bind(transport);
    transport.close = () => close().finally(() => channel.close());
    channel.stderr.on('data', onStderr);
    channel.stdin.on('error', () => void transport.close());
    channel.stdout.once('close', () => void transport.close());
    return transport;
  }

  private async http({ transport, url, headers }: HttpServer): Promise<Transport> {
    const dispatcher = (this.dispatcher ??= new Agent({
      connect: this.connector(),
      headersTimeout: 0,
      bodyTimeout: 0,
    }));
    const options = {
      requestInit: { headers: resolveWithin(headers, this.allowEnv) },
      fetch: (to: string | URL, init?: RequestInit) =>
        // eslint-disable-next-line @typescript-eslint/no-unsafe-class-instance-assignment -- Node's own fetch is undici's.
        undiciFetch(to, { ...(init as UndiciInit), dispatcher }) as Promise<Response>,
    };
    if (transport !== 'sse') {
      const { StreamableHTTPClientTransport } =
        await import('@modelcontextprotocol/sdk/client/streamableHttp.js');
      return new StreamableHTTPClientTransport(new URL(url), options);
    }
    const sse = await import('@modelcontextprotocol/sdk/client/sse.js');
    // eslint-disable-next-line @typescript-eslint/no-deprecated -- It is the default of Harbor's format.
    return new sse.SSEClientTransport(new URL(url), options);
  }

  private connector(): buildConnector.connector {
    return ({ hostname, port, protocol }, done) => {
      const secure = protocol === 'https:';
      this.sandbox.attach(tunnel(hostname, port || (secure ? '443' : '80')), this.task.agent.user).then(
        (channel) => {
          const socket = socketOver(channel);
          // eslint-disable-next-line @typescript-eslint/no-unsafe-class-instance-assignment -- See socketOver.
          const plain = socket as Socket;
          done(null, secure ? connectTls({ socket, host: hostname, servername: hostname }) : plain);
        },
        (error: unknown) => done(error as Error, null),
      );
    };
  }
}
