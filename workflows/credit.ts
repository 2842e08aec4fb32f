import { patched } from '@temporalio/workflow';
import type { Exported, PatchRef, Unavailable } from '../activities/phases/snapshot';
import { utility } from '../core/credit/utility';
import { phaseTimeoutMs } from '../core/deadlines';
import type { Verdict } from '../core/outcome';
import type { CreditSpec } from '../core/request';
import type { Credit, CreditBlock } from '../core/result';
import type { TrialRun } from './trial-run';

function utilityOf(verdict: Verdict | Unavailable, spec: CreditSpec): number | Unavailable {
  if ('unavailable' in verdict) return verdict;
  if (spec.utility === 'reward') return verdict.reward;
  return 'missing' in verdict.tests ? { unavailable: verdict.tests.missing } : utility(verdict.tests, spec);
}

function withoutBlocks({ unavailable: why }: Unavailable): Credit {
  return { status: 'unavailable', why, selected: null, blocks: [] };
}

/** Learns what an edit was worth by verifying the work without it. Whatever goes wrong here, the reward stands. */
export async function assignCredit(
  run: TrialRun,
  spec: CreditSpec,
  patches: Exported | Unavailable,
  verdict: Verdict,
): Promise<Credit> {
  if ((run.plan?.steps.length ?? 1) > 1) return withoutBlocks({ unavailable: 'the task has several steps' });
  if ('unavailable' in patches) return withoutBlocks(patches);
  const plan = patches.credit ?? { unavailable: 'no snapshots were taken' };
  if ('unavailable' in plan) return withoutBlocks(plan);
  const { blocks, counterfactuals } = plan;
  const selected = counterfactuals[0]?.idx ?? null;
  if (selected === null) return { status: 'no_eligible_block', selected, blocks };
  const unavailable = (why: string): Credit => ({ status: 'unavailable', why, selected, blocks });

  const final = utilityOf(verdict, spec);
  if (typeof final !== 'number') return unavailable(final.unavailable);
  if (run.findings.error) return unavailable('the trial has no reward');

  const judge = async (name: string, summary: string, patch: PatchRef): Promise<Verdict | Unavailable> => {
    const neededMs = 1000 * (run.findings.timings.verify ?? 0);
    if (phaseTimeoutMs(run.limits, 'work', Date.now()) < neededMs)
      return { unavailable: "another verification does not fit before the trial's deadline" };
    return run.optional(() => run.verifyFresh(name, summary, patch));
  };

  // A counterfactual is a patch alone, so the final verdict must not rest on more than that.
  const { rest, ...patchAlone } = patches.final;
  if (spec.control && (run.spec.verify !== 'fresh' || (rest && patched('control-beside-the-rest')))) {
    const control = await judge('control', 'Control: verify the final patch in a new sandbox', patchAlone);
    if ('unavailable' in control) return unavailable(`the control failed: ${control.unavailable}`);
    if (control.reward !== verdict.reward || utilityOf(control, spec) !== final)
      return unavailable(
        `the control disagrees: the final patch gets another verdict in a new sandbox (reward ${control.reward}) than the work did ` +
          `(reward ${verdict.reward}), so a test is flaky or some of the work is not in the patch`,
      );
  }

  // Identical patches are judged once, and the final one has been.
  const byTree = new Map<string, number | Unavailable>([[patches.final.tree, final]]);
  const utilityWithout = async (idx: number, patch: PatchRef): Promise<number | Unavailable> => {
    const found =
      byTree.get(patch.tree) ??
      utilityOf(await judge(`counterfactual-${idx}`, `Verify without block ${idx}`, patch), spec);
    byTree.set(patch.tree, found);
    return found;
  };
  const judged = new Map<number, Pick<CreditBlock, 'delta' | 'why'>>();
  for (const { idx, patch } of counterfactuals) {
    const without = 'tree' in patch ? await utilityWithout(idx, patch) : patch;
    if (typeof without === 'number') judged.set(idx, { delta: final - without });
    else if (idx === selected) return unavailable(`the counterfactual failed: ${without.unavailable}`);
    else judged.set(idx, { delta: null, why: without.unavailable });
  }
  const pastLimit = spec.blocks === 'all' ? { why: `max_blocks is ${spec.max_blocks}` } : {};
  return {
    status: 'ok',
    selected,
    blocks: blocks.map((block) =>
      block.reason === 'ok' ? { ...block, ...(judged.get(block.idx) ?? pastLimit) } : block,
    ),
  };
}
