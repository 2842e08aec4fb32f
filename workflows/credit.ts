import { patched } from '@temporalio/workflow';
import type { Exported, PatchRef, Unavailable } from '../activities/phases/snapshot';
import type { Upcoming } from '../activities/phases/verify/fresh';
import { meanOf } from '../core/advantages';
import { utility } from '../core/credit/utility';
import { phaseTimeoutMs } from '../core/deadlines';
import type { Verdict } from '../core/outcome';
import type { CreditSpec } from '../core/request';
import type { Credit, CreditBlock } from '../core/result';
import { meets } from '../core/task-steps';
import type { TrialRun } from './trial-run';

function withoutBlocks({ unavailable: why }: Unavailable): Credit {
  return { status: 'unavailable', why, selected: null, blocks: [] };
}

/** Verifies other work than the trial's own. Work and verdicts come as lists, with one for each of the task's steps that ran. */
class Judge {
  constructor(
    private readonly run: TrialRun,
    private readonly spec: CreditSpec,
    private readonly own: Verdict[],
  ) {}

  /** The steps count as they do in the reward. */
  utilityOf(verdicts: Verdict[] | Unavailable): number | Unavailable {
    if ('unavailable' in verdicts) return verdicts;
    const values: number[] = [];
    for (const { reward, tests } of this.run.plan?.strategy === 'final' ? verdicts.slice(-1) : verdicts) {
      if (this.spec.utility === 'reward') values.push(reward);
      else if ('missing' in tests) return { unavailable: tests.missing };
      else values.push(utility(tests, this.spec));
    }
    return meanOf(values);
  }

  /** The steps before `from` keep their verdicts. As in the trial, a step that misses its `min_reward` is the last. */
  async verdictsOn(
    name: string,
    summary: string,
    work: PatchRef[],
    from: number,
  ): Promise<Verdict[] | Unavailable> {
    const { run, own } = this;
    const verdicts: Verdict[] = [];
    for (const [step, patch] of work.entries()) {
      const least = run.plan?.steps[step]?.min_reward ?? {};
      const isIdle =
        run.plan?.strategy === 'final' && step < work.length - 1 && Object.keys(least).length === 0;
      const kept = step < from || isIdle ? own[step] : undefined;
      const verdict = kept ?? (await this.verify(name, summary, patch, work.slice(0, step)));
      if ('unavailable' in verdict) return verdict;
      verdicts.push(verdict);
      if (!meets(verdict, least)) break;
    }
    return verdicts;
  }

  private async verify(
    name: string,
    summary: string,
    patch: PatchRef,
    earlier: PatchRef[],
  ): Promise<Verdict | Unavailable> {
    const { run } = this;
    const neededMs = (1000 * (run.findings.timings.verify ?? 0)) / this.own.length;
    if (phaseTimeoutMs(run.limits, 'work', Date.now()) < neededMs)
      return { unavailable: "another verification does not fit before the trial's deadline" };
    return run.optional(() => run.verifyFresh(summary, { name, patch, earlier }));
  }
}

/** The trial's verdicts, or why they cannot be compared with those on other work. */
function ownVerdicts({ findings, plan }: TrialRun, work: PatchRef[] | undefined): Verdict[] | Unavailable {
  const verdicts = (findings.steps ?? [findings]).flatMap(({ verdict }) => verdict ?? []);
  if ((plan?.steps.length ?? 1) === 1) return verdicts;
  if (!work || !patched('credit-for-steps')) return { unavailable: 'the task has several steps' };
  const unrun = findings.steps?.find(({ not_run }) => not_run !== undefined);
  return unrun ? { unavailable: `the step "${unrun.name}" did not run` } : verdicts;
}

const CONTROL = 'control';
const counterfactualName = (idx: number): string => `counterfactual-${idx}`;

/** A counterfactual is a patch alone, so the final verdict must not rest on more than that. */
const needsControl = ({ spec }: TrialRun, { rest }: Exported['final']): boolean =>
  spec.credit?.control === true && (spec.verify !== 'fresh' || rest !== undefined);

/** The verifications that `assignCredit` will ask for if all goes well, so that a host may begin them early. */
export function upcomingFor(run: TrialRun, patches: Exported | Unavailable): Upcoming[] {
  const { spec, findings, plan } = run;
  if (!spec.credit || findings.error || (plan?.steps.length ?? 1) > 1 || 'unavailable' in patches) return [];
  if (!patches.credit || 'unavailable' in patches.credit) return [];
  const { rest, ...patchAlone } = patches.final;
  const upcoming: Upcoming[] = [];
  for (const { idx, patch } of patches.credit.counterfactuals) {
    const judged = [patchAlone, ...upcoming.map((each) => each.patch)];
    if ('tree' in patch && judged.every(({ tree }) => tree !== patch.tree))
      upcoming.push({ name: counterfactualName(idx), patch });
  }
  const hasControl = patches.credit.counterfactuals.length > 0 && needsControl(run, patches.final);
  return hasControl ? [{ name: CONTROL, patch: patchAlone }, ...upcoming] : upcoming;
}

/** Learns what an edit was worth by verifying the work without it. Whatever goes wrong here, the reward stands. */
export async function assignCredit(
  run: TrialRun,
  spec: CreditSpec,
  patches: Exported | Unavailable,
): Promise<Credit> {
  if ('unavailable' in patches) return withoutBlocks(patches);
  const plan = patches.credit ?? { unavailable: 'no snapshots were taken' };
  if ('unavailable' in plan) return withoutBlocks(plan);
  const own = ownVerdicts(run, plan.steps);
  if ('unavailable' in own) return withoutBlocks(own);
  const { blocks, counterfactuals } = plan;
  const selected = counterfactuals[0]?.idx ?? null;
  if (selected === null) return { status: 'no_eligible_block', selected, blocks };
  const unavailable = (why: string): Credit => ({ status: 'unavailable', why, selected, blocks });

  const judge = new Judge(run, spec, own);
  const final = judge.utilityOf(own);
  if (typeof final !== 'number') return unavailable(final.unavailable);
  if (run.findings.error) return unavailable('the trial has no reward');

  const { rest, ...patchAlone } = patches.final;
  const work = plan.steps ?? [patchAlone];
  if (
    needsControl(run, patches.final) &&
    (run.spec.verify !== 'fresh' || patched('control-beside-the-rest'))
  ) {
    const from = Math.min(...counterfactuals.map(({ taskStep = 0 }) => taskStep));
    const control = await judge.verdictsOn(
      CONTROL,
      'Control: verify the final patch in a new sandbox',
      work,
      from,
    );
    if ('unavailable' in control) return unavailable(`the control failed: ${control.unavailable}`);
    const [theirs, ours] = [control, own].map((verdicts) => verdicts.map(({ reward }) => reward).join(', '));
    if (theirs !== ours || judge.utilityOf(control) !== final)
      return unavailable(
        `the control disagrees: the final patch gets another verdict in a new sandbox (reward ${theirs ?? ''}) than the work did ` +
          `(reward ${ours ?? ''}), so a test is flaky or some of the work is not in the patch`,
      );
  }

  // Identical work is judged once, and the trial's own has been.
  const keyOf = (each: PatchRef[]): string => each.map(({ tree }) => tree).join();
  const byTrees = new Map<string, number | Unavailable>([[keyOf(work), final]]);
  const utilityWithout = async (
    idx: number,
    patch: PatchRef,
    step: number,
  ): Promise<number | Unavailable> => {
    const other = work.map((each, at) => (at === step ? patch : each));
    const found =
      byTrees.get(keyOf(other)) ??
      judge.utilityOf(
        await judge.verdictsOn(counterfactualName(idx), `Verify without block ${idx}`, other, step),
      );
    byTrees.set(keyOf(other), found);
    return found;
  };
  const judged = new Map<number, Pick<CreditBlock, 'delta' | 'why'>>();
  for (const { idx, patch, taskStep = 0 } of counterfactuals) {
    const without = 'tree' in patch ? await utilityWithout(idx, patch, taskStep) : patch;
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
