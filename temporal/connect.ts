import { Client, Connection } from '@temporalio/client';
import { loadClientConnectConfig, type ClientConnectConfig } from '@temporalio/envconfig';
import type { NativeConnectionOptions } from '@temporalio/worker';
import { variable } from '../activities/variable';
import { InputError, messageOf, rootCause } from '../core/errors';
import { EmbeddedTemporal } from './embedded';
import { ensureSearchAttributes } from './search-attributes';
import { openTunnel, type Tunnel } from './tunnel';

export interface Temporal {
  client: Client;
  namespace: string;
  /** Address, TLS, API key and tunnel, for a worker's own connection. */
  options: NativeConnectionOptions;
  /** Stays the same from one start of the embedded server to the next. */
  identity: string;
  /** Only the embedded server's is known. */
  uiUrl: string | undefined;
  close(): Promise<void>;
}

// gRPC would otherwise wait up to two minutes before it notices that a server is back.
const RECONNECT = { 'grpc.initial_reconnect_backoff_ms': 200, 'grpc.max_reconnect_backoff_ms': 1000 };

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
    connection = await Connection.connect({ ...options, channelArgs: RECONNECT, connectTimeout: 5000 });
    await ensureSearchAttributes(connection, namespace);
    const identity = embedded ? 'embedded' : `${options.address}/${namespace}`;
    tunnel = await openTunnel(connection.options.address, embedded ? 'relay' : 'proxy');
    return {
      client: new Client({ connection, namespace }),
      namespace,
      options: embedded
        ? { address: tunnel.address, grpcCompression: { codec: 'none' } }
        : { ...options, proxy: { type: 'http-connect', targetHost: tunnel.address } },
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
