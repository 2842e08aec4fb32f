import { firstOwnTurn } from '../../../core/checkpoints';
import type { TrialSpec } from '../../../core/request';
import { sequencesIn } from '../../../core/sequences';
import { TokenTrajectory, type StoredTokens } from '../../../core/tokens';
import type { Entry } from '../../../core/trajectory';
import { FILE, type Store } from '../../../store/store';
import type { Markers } from '../../state/markers';
import { toNpy } from './routing';

/** Stores the trial's tokens, if its policy gave any, each sequence cut to the limits. */
export async function archiveTokens(
  store: Store,
  id: string,
  spec: TrialSpec,
  entries: Entry[],
  markers: Pick<Markers, 'readRouting'>,
): Promise<void> {
  const { policy, limits, credit } = spec;
  const shape = policy?.routed_experts;
  const found = sequencesIn(entries).filter(({ own }) => own[0]?.reply.tokens);
  const sequences: StoredTokens[] = [];
  for (const [index, { kind, ...sequence }] of found.entries()) {
    const nodes = [...sequence.inherited, ...sequence.own];
    const own = sequence.own.filter(({ turn }) => turn >= firstOwnTurn(spec));
    const turns = nodes.flatMap(({ reply }) => reply.tokens ?? []);
    const trajectory = TokenTrajectory.of(turns, shape !== undefined, nodes.length - own.length).cut(
      limits.response_length ?? Infinity,
    );

    let routed_experts: StoredTokens['routed_experts'] = null;
    if (shape && trajectory.routingRows !== null) {
      const chunks: Buffer[] = [];
      for (const { file } of turns.flatMap((turn) => turn.routing))
        chunks.push(await markers.readRouting(file));
      const { file, description } = toNpy(chunks, trajectory.routingRows, shape);
      await store.put(id, kind === 'main' ? FILE.routedExperts : FILE.routedExpertsOf(index), file);
      routed_experts = description;
    }
    const arrays = trajectory.arrays();
    sequences.push({
      version: 1,
      ...arrays,
      routed_experts,
      credit_settings: credit ? { lambda: credit.lambda, cap: credit.cap } : null,
      kind,
      turns: own.slice(0, arrays.turn_spans.length).map(({ turn }) => turn),
      other_sequences: found.length - 1,
    });
  }
  if (sequences.length > 1) await store.put(id, FILE.sequences, JSON.stringify({ version: 1, sequences }));
  const main = sequences.find(({ kind }) => kind === 'main');
  if (main) await store.put(id, FILE.tokens, JSON.stringify(main));
}
