import { Client, Connection } from '@temporalio/client';
import { loadClientConnectConfig, type ClientConnectConfig } from '@temporalio/envconfig';
import type { NativeConnectionOptions } from '@temporalio/worker';
import { isIPv6 } from 'node:net';
import { variable } from '../system/variable';
import { InputError, messageOf, rootCause } from '../core/errors';
import { NO_PROXY } from './dev-server';
import { EmbeddedTemporal } from './embedded';
import { ensureSearchAttributes } from './search-attributes';
import { openTunnel, type Tunnel } from './tunnel';

export interface Temporal {
  client: Client;
  namespace: string;
  /** For a worker's own connection, which goes through the tunnel where it can. */
  options: NativeConnectionOptions;
  /** Stays the same from one start of the embedded server to the next. */
  identity: string;
  /** Only the embedded server's is known. */
  uiUrl: string | undefined;
  close(): Promise<void>;
}

const CONNECT_TIMEOUT_MS = 5000;
// gRPC would otherwise wait up to two minutes before it notices that a server is back.
const RECONNECT = { 'grpc.initial_reconnect_backoff_ms': 200, 'grpc.max_reconnect_backoff_ms': 1000 };

type Options = ClientConnectConfig['connectionOptions'];

/**
 * Under TLS a request through the tunnel still names the server, but without TLS it names the tunnel. A front that routes
 * by name refuses that, and is then reached straight. Little is lost: it takes connections while the server is down.
 */
async function throughIfPossible(tunnel: Tunnel, straight: Options, namespace: string): Promise<Options> {
  const tls = straight.tls === true ? {} : straight.tls;
  const serverNameOverride = (tls && tls.serverNameOverride) || tunnel.serverName;
  // The SDK cannot take an IPv6 address as a server's name.
  if (tls && isIPv6(serverNameOverride)) return straight;
  const through = { ...straight, address: tunnel.address, tls: tls && { ...tls, serverNameOverride } };
  const probe = Connection.lazy({ ...through, interceptors: [], channelArgs: NO_PROXY });
  try {
    await probe.withDeadline(Date.now() + CONNECT_TIMEOUT_MS, () =>
      probe.workflowService.describeNamespace({ namespace }),
    );
    return through;
  } catch {
    return straight;
  } finally {
    await probe.close();
  }
}

/** Connects to TEMPORAL_ADDRESS, with the SDK's other variables, or else to the data directory's embedded server. */
export async function connectTemporal(dataDir: string, notify: (message: string) => void): Promise<Temporal> {
  const embedded =
    variable('TEMPORAL_ADDRESS') === undefined ? await EmbeddedTemporal.hold(dataDir, notify) : undefined;
  let connection: Connection | undefined;
  let tunnel: Tunnel | undefined;
  const close = async (): Promise<void> => {
    tunnel?.close();
    await connection?.close();
    await embedded?.release();
  };
  try {
    const config: ClientConnectConfig = embedded
      ? { connectionOptions: { address: embedded.address } }
      : loadClientConnectConfig();
    const { connectionOptions: options, namespace = 'default' } = config;
    connection = await Connection.connect({
      ...options,
      channelArgs: { ...RECONNECT, ...(embedded && NO_PROXY) },
      connectTimeout: CONNECT_TIMEOUT_MS,
    });
    await ensureSearchAttributes(connection, namespace);
    const identity = embedded ? 'embedded' : `${options.address}/${namespace}`;
    tunnel = await openTunnel(connection.options.address);
    return {
      client: new Client({ connection, namespace }),
      namespace,
      options: embedded
        ? { address: tunnel.address, grpcCompression: { codec: 'none' } }
        : await throughIfPossible(tunnel, options, namespace),
      identity,
      uiUrl: embedded?.uiUrl,
      close,
    };
  } catch (error) {
    await close();
    if (embedded || error instanceof InputError) throw error;
    throw new InputError(
      `Cannot connect to Temporal at ${variable('TEMPORAL_ADDRESS')} (${messageOf(rootCause(error))}). Check it and the TEMPORAL_ variables, or unset TEMPORAL_ADDRESS to use the embedded server.`,
    );
  }
}
